# @package _global_
defaults:
  - transformer_lm

module: lmtrain.text.modules.MaskedModule
epoch_limit: 30
model:
  _target_: lmtrain.text.config.MaskedConfig
data:
  _target_: lmtrain.text.data.MaskedTextData
  mask_ratio: 0.3
