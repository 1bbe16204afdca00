# @package _global_
defaults:
  - transformer_lm
  - override /model: mor

module: lmtrain.text.modules.RecursiveModule
model:
  depth_spread: 1.0
trainer:
  max_steps: {scratch: 600, fine_tune: 1100}
