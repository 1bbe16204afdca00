run_dir: 587b27a/seq2seq/finished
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
  _target_: lmtrain.translation.config.TranslatorConfig
  width: 8
  embedding: null
  layers: 1
  heads: 2
  bidirectional: true
  attention: true
  tie_embeddings: true
  dropout: 0.0
  label_smoothing: 0.1
  teacher_forcing: 1.0
data:
  _target_: lmtrain.translation.data.TranslationData
  path: numbers.tsv
  val_path: null
  test_path: null
  hub: null
  subset: null
  split: null
  source_lang: null
  target_lang: null
  encoding: utf-8
  val_ratio: 0.05
  test_ratio: 0.05
  held_out_pairs: 1000
  vocabulary: words
  vocab_size: 4000
  max_length: 128
  batch_tokens: 1000
  batch_size: 4
  val_limit: 32
  workers: 0
  copy: true
optim:
  _target_: lmtrain.core.optim.muon
  lr: 0.03
  momentum: 0.85
  weight_decay: 0.1
  adamw_lr_ratio: 0.4
  betas:
  - 0.9
  - 0.99
  eps: 1.0e-08
schedule:
  _target_: lmtrain.core.schedules.hold_decay
  warmup: 0.02
  decay: 0.9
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
module: lmtrain.translation.module.TranslationModule
