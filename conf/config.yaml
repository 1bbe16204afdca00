defaults:
  - _self_
  - model: null
  - data: null
  - optim: adamw
  - schedule: cosine
  - trainer: default
  - experiment: null
  - sweep: null
  - debug: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run_dir: null # null: runs/EXPERIMENT/ID, where ID is a digest of the settings and the data
init_from: null # a run, checkpoint, model folder or hub name to fine-tune
seed: 0
minutes: null # the time for the whole run, which then measures this machine and chooses its own steps
epochs: null # the budget, where trainer.max_steps is not given
flops: null # likewise: training FLOPs, counted over the matmuls
epoch_limit: null # shortens an experiment's own budget on small data
eval_every: 500 # optimiser steps, or `epoch`
checkpoint_every: 500 # likewise
score_limit: auto # the most examples of each split in the final scoring; null: all
compile: auto
dry_run: false # true: print the settings, the size, and the expected time and memory, and train nothing

# Lightning's own, by name: callbacks.rate._target_=lightning.pytorch.callbacks.LearningRateMonitor
callbacks: {}
loggers: {}

early_stopping:
  patience: null # validations in a row without a new best
  target: null # a value of the monitored metric

# A run keeps everything in its own folder, so Hydra needs none.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .
