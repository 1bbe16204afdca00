# @package _global_
defaults:
  - override /model: transformer
  - override /data: text
  - override /optim: muon
  - override /schedule: hold_decay

module: lmtrain.text.modules.LanguageModule
epoch_limit: 8
eval_every: 200
checkpoint_every: 200
optim:
  lr: {scratch: 2e-2, fine_tune: 4e-3}
  weight_decay: 0.1
trainer:
  max_steps: 1100
