run_dir: 587b27a/transformer_lm_classic/finished
init_from: null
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
  _target_: lmtrain.text.config.ClassicConfig
  width: 8
  heads: 2
  layers: 1
  dropout: 0.1
data:
  _target_: lmtrain.text.data.TextData
  path: animals.txt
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
  vocab_size: 280
  mode: packed
  context: 16
  batch_size: 4
  val_limit: 32
  workers: 0
  cache_dir: null
  min_frequency: 2
  tokenizer_min_chars: 100
optim:
  _target_: lmtrain.core.optim.adamw
  lr: 0.0003
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
schedule:
  _target_: lmtrain.core.schedules.constant
trainer:
  max_steps: 20
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: ddp
  precision: 32-true
  accumulate_grad_batches: 1
  gradient_clip_val: null
  log_every_n_steps: 1
module: lmtrain.text.modules.LanguageModule
