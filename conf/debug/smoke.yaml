# @package _global_
# A tiny network for a few steps.
model:
  width: 16
  heads: 2
data:
  batch_size: 4
  val_limit: 32
trainer:
  max_steps: 10
  log_every_n_steps: 1
epoch_limit: null
eval_every: 5
checkpoint_every: 5
