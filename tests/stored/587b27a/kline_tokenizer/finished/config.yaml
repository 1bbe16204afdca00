run_dir: 587b27a/kline_tokenizer/finished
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
  _target_: lmtrain.kline.tokenizer_config.TokenizerConfig
  width: 8
  heads: 2
  layers: 1
  dropout: 0.0
  s1_bits: 3
  s2_bits: 3
  beta: 0.0
  zeta: 0.01
  sharpness: 1.5
  decorrelation: 1.0
  evenness: 0.02
data:
  _target_: lmtrain.kline.data.KlineData
  path: candles.csv
  val_path: null
  test_path: null
  columns: null
  date_order: null
  decimal: null
  encoding: null
  symbol: null
  timezone: null
  val_ratio: 0.15
  test_ratio: 0.15
  val_start: null
  test_start: null
  lookback: 6
  horizon: 1
  clip: 5.0
  batch_size: 4
  val_limit: 32
  workers: 0
optim:
  _target_: lmtrain.core.optim.shampoo
  lr: 0.013
  momentum: 0.97
  weight_decay: 0.03
  adamw_lr_ratio: 0.4
  betas:
  - 0.9
  - 0.99
  eps: 1.0e-08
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
module: lmtrain.kline.tokenizer_module.TokenizerModule
