run_dir: 587b27a/kline_forecaster/finished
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
  _target_: lmtrain.kline.forecaster_config.ForecasterConfig
  width: 8
  heads: 2
  layers: 1
  dropout: 0.0
data:
  _target_: lmtrain.kline.forecaster_data.ForecasterData
  path: candles.csv
  val_path: null
  test_path: null
  columns: null
  date_order: null
  decimal: null
  encoding: null
  symbol: null
  timezone: null
  adjust: false
  val_ratio: 0.15
  test_ratio: 0.15
  val_start: null
  test_start: null
  lookback: 6
  context: 128
  horizon: 1
  batch_size: 4
  val_limit: 32
  workers: 0
optim:
  _target_: lmtrain.core.optim.muon
  lr: 0.03
  momentum: 0.95
  weight_decay: 0.0
  adamw_lr_ratio: 0.6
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
module: lmtrain.kline.forecaster_module.ForecasterModule
