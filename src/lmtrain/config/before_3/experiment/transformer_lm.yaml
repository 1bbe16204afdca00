# @package _global_
defaults:
  - override /model: transformer
  - override /data: text
  - override /optim: muon_decay
  - override /schedule: hold_decay

module: lmtrain.text.modules.LanguageModule
epoch_limit: 5
eval_every: 200
checkpoint_every: 200
trainer:
  max_steps: 1100
