# @package _global_
defaults:
  - override /model: gru
  - override /data: parallel
  - override /optim: muon_quick
  - override /schedule: long_decay

module: lmtrain.translation.module.TranslationModule
epoch_limit: 30
eval_every: 200
checkpoint_every: 200
model:
  dropout: 0.0 # it slows learning, and so short a budget gains nothing back
data:
  copy: true # numbers, names and addresses pass through
trainer:
  max_steps: 700
