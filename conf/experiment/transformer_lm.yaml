# @package _global_
defaults:
  - override /model: transformer
  - override /data: text
  - override /optim: muon_decay
  - override /schedule: hold_decay

module: lmtrain.text.modules.LanguageModule
auto_size: true # A new model's sizes and rates follow its budget and its text, unless that budget is in steps or epochs.
epoch_limit: 5
eval_every: 200
checkpoint_every: 200
model:
  init: informed
trainer:
  max_steps: {scratch: 640, fine_tune: 1100}
