# @package _global_
# Sized for an 80 GB GPU and gigabytes of text.
defaults:
  - transformer_lm
  - override /model: transformer_124m

auto_size: false
model:
  init: random # a head start of some hundred steps is nothing to this budget
data:
  vocab_size: 50304
  context: 1024
  batch_size: 32
eval_every: 1000
checkpoint_every: 1000
trainer:
  max_steps: 50000
