# @package _global_
# Upstream Kronos's recipe.
defaults:
  - override /model: kline_tokenizer_base
  - override /data: kline
  - override /optim: adamw
  - override /schedule: one_cycle

module: lmtrain.kline.tokenizer_module.TokenizerModule
seed: 42
epochs: 30
eval_every: epoch
model:
  beta: 0.05
  zeta: 0.05
data:
  batch_size: 32
optim:
  lr: 2e-4
  weight_decay: 0.1
trainer:
  gradient_clip_val: 2.0
