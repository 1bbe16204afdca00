# Needs `pip install wandb`. Its files go into the run folder.
wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  project: lmtrain
  name: null # null: the run folder
  tags: ${tags}
  offline: false
