run_dir: 587b27a/lora/finished
init_from: llama
seed: 0
epochs: null
flops: null
epoch_limit: null
eval_every: 5
checkpoint_every: 5
compile: false
callbacks: {}
loggers: {}
early_stopping:
  patience: null
  target: null
model:
  _target_: lmtrain.text.config.TransformerConfig
  width: 8
  heads: 2
  layers: 1
  dropout: 0.0
  init: informed
  kv_heads: 1
  ff_width: 16
  qk_norm: false
  tie_embeddings: false
  rope_theta: 10000.0
  head_size: 4
  norm_eps: 1.0e-06
  qkv_bias: false
  rope_scaling: null
  transformers: null
data:
  _target_: lmtrain.text.data.TextData
  path: chats.jsonl
  val_path: null
  test_path: null
  hub: null
  subset: null
  split: null
  text_column: text
  encoding: utf-8
  val_ratio: 0.1
  test_ratio: 0.0
  held_out_megabytes: 4.0
  tokenizer: bpe
  vocab_size: 2048
  mode: chats
  context: 256
  batch_size: 4
  val_limit: 32
  workers: 0
  cache_dir: null
  words: standard
optim:
  _target_: lmtrain.core.optim.adamw
  lr: 0.0005
  betas:
  - 0.9
  - 0.99
  weight_decay: 0.0
schedule:
  _target_: lmtrain.core.schedules.hold_decay
  warmup: 0.02
  decay: 0.7
  floor: 0.0
trainer:
  max_steps: 20
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: ddp
  precision: 32-true
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
module: lmtrain.text.modules.LanguageModule
lora:
  rank: 2
