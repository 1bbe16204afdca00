# @package _global_
defaults:
  - override /model: mor
  - override /data: text
  - override /optim: adamw
  - override /schedule: cosine

module: lmtrain.text.modules.RecursiveModule
seed: 42
epochs: 15
eval_every: 500
early_stopping:
  target: 1.8
model:
  width: 384
  heads: 6
  layers: 6 # a first, two shared ones run twice, and a last
  recursions: 2
  init_std: 0.02
  compute_penalty: 1e-4
data:
  mode: lines
  context: 128
  batch_size: 16
  filter:
    min_chars: 50
    max_chars: 400
    min_spaces: 8
    bad_starts: [http, www, ftp]
    max_full_stops: 0.1
    unique_prefix: 100
    min_tokens: 30
    max_tokens: 128
    max_examples: 50000
optim:
  lr: 5e-4
  betas: [0.9, 0.99]
  eps: 1e-6
  weight_decay: 0.01
schedule:
  warmup: 0.05
trainer:
  gradient_clip_val: 1.0
