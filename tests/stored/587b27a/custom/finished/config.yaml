run_dir: 587b27a/custom/finished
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
optim:
  _target_: lmtrain.core.optim.adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
schedule:
  _target_: lmtrain.core.schedules.cosine
  warmup: 0.05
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
module: spirals.Classifier
model:
  _target_: spirals.network
  dropout: 0.1
  width: 16
data:
  _target_: spirals.Spirals
  batch_size: 4
