# @package _global_
defaults:
  - override /model: kline_predictor_tiny
  - override /data: kline
  - override /optim: muon
  - override /schedule: hold_decay

module: lmtrain.kline.predictor_module.PredictorModule
tokenizer: null # a run, checkpoint, Kronos folder or hub name; null: that of init_from, or else a first stage trains one
tokenizer_steps: 300 # the budget of that stage
eval_every: 100 # a small file is overfitted within a few hundred steps
model:
  init: informed
data:
  _target_: lmtrain.kline.data.DatedKlineData
  batch_size: 16
  longest_lookback: 400 # upstream's own, under which a candle's move is smaller
trainer:
  max_steps: 600
