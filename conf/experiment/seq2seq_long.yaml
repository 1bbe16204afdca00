# @package _global_
# Up to half an hour on two cores.
defaults:
  - seq2seq

model:
  dropout: 0.25
data:
  batch_tokens: 2000
trainer:
  max_steps: 3200
