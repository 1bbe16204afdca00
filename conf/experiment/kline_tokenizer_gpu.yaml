# @package _global_
# The default recipe at the published size, with a batch that fills a GPU.
defaults:
  - kline_tokenizer
  - override /model: kline_tokenizer_base
  - override /optim: muon # Shampoo gains most on small batches

data:
  batch_size: 512
eval_every: 1000
checkpoint_every: 1000
trainer:
  max_steps: 10000
