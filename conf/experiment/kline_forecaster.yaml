# @package _global_
defaults:
  - override /model: kline_forecaster
  - override /data: kline_moves
  - override /optim: muon
  - override /schedule: hold_decay

module: lmtrain.kline.forecaster_module.ForecasterModule
eval_every: 25 # a small file is overfitted within a hundred steps
optim:
  lr: {scratch: 3e-3, fine_tune: 5e-4}
  adamw_lr_ratio: 0.6
trainer:
  max_steps: 800
  precision: 32-true # a network this small gains nothing from less
