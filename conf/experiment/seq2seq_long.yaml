# @package _global_
# Up to half an hour on two cores.
defaults:
  - seq2seq
  - override /optim: muon
  - override /schedule: hold_decay

model:
  dropout: 0.25
data:
  batch_tokens: 2000
optim:
  lr: {scratch: 1e-2, fine_tune: 2e-3}
  weight_decay: 0.1
trainer:
  max_steps: 3200
