# @package _global_
defaults:
  - override /model: kline_tokenizer_small
  - override /data: kline
  - override /optim: muon
  - override /schedule: hold_decay

module: lmtrain.kline.tokenizer_module.TokenizerModule
trainer:
  max_steps: 4500
