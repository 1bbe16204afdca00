# The rate of each group of weights. A run already charts that of the first.
lr_monitor:
  _target_: lightning.pytorch.callbacks.LearningRateMonitor
  logging_interval: step
