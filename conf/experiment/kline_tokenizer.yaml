# @package _global_
defaults:
  - override /model: kline_tokenizer_small
  - override /data: kline
  - override /optim: muon
  - override /schedule: hold_decay

module: lmtrain.kline.tokenizer_module.TokenizerModule
model:
  # Upstream's quantiser (0.05, 0.05, 0, 0) costs both accuracy and codebook use.
  beta: 0.0
  zeta: 0.01
  sharpness: 1.5
  decorrelation: 1.0
trainer:
  max_steps: 3000
