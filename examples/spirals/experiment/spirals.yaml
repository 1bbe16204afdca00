# @package _global_
module: spirals.Classifier
model:
  _target_: spirals.network
  dropout: 0.1
data:
  _target_: spirals.Spirals
optim:
  lr: 1e-2
trainer:
  max_steps: 600
eval_every: 200
