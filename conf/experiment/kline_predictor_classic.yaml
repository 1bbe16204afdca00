# @package _global_
# Upstream Kronos's recipe.
defaults:
  - override /model: kline_predictor_small
  - override /data: kline
  - override /optim: adamw
  - override /schedule: one_cycle

module: lmtrain.kline.predictor_module.PredictorModule
tokenizer: null
tokenizer_steps: null # null: as in experiment=kline_tokenizer
seed: 42
epochs: 30
eval_every: epoch
model:
  learn_from: window
data:
  _target_: lmtrain.kline.data.DatedKlineData
  batch_size: 32
optim:
  lr: 4e-5
  betas: [0.9, 0.95]
  weight_decay: 0.1
trainer:
  gradient_clip_val: 3.0
