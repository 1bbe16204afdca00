# @package _global_
# Mixture-of-Recursions beside a plain Transformer of the same width and layers run, at equal training FLOPs.
auto_size: false
flops: 8e12
epoch_limit: null
trainer:
  max_steps: null
model:
  width: 96
  heads: 3
  layers: 6
data:
  context: 256
  batch_size: 8

hydra:
  sweeper:
    params:
      experiment: mor_lm,transformer_lm
      ++seed: 0,1,2
