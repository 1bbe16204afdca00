# @package _global_
defaults:
  - override /model: gru
  - override /data: parallel
  - override /optim: muon
  - override /schedule: hold_decay

module: lmtrain.translation.module.TranslationModule
epoch_limit: 30
eval_every: 200
checkpoint_every: 200
optim:
  lr: {scratch: 1e-2, fine_tune: 2e-3}
  weight_decay: 0.1
trainer:
  max_steps: 1000
