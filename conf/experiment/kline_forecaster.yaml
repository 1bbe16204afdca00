# @package _global_
defaults:
  - override /model: kline_forecaster
  - override /data: kline_moves
  - override /optim: muon_gentle
  - override /schedule: hold_decay

module: lmtrain.kline.forecaster_module.ForecasterModule
eval_every: 25 # a small file is overfitted within a hundred steps
trainer:
  max_steps: 800
  precision: 32-true # a network this small gains nothing from less
