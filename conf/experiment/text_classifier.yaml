# @package _global_
defaults:
  - override /model: classifier
  - override /data: labelled
  - override /optim: muon_decay
  - override /schedule: hold_decay

module: lmtrain.text.classifier.module.ClassifierModule
epoch_limit: 20
eval_every: 200
checkpoint_every: 400
trainer:
  max_steps: 2400
