# @package _global_
defaults:
  - transformer_lm
  - override /model: mor

module: lmtrain.text.modules.RecursiveModule
model:
  depth_spread: 0.5
  gate_scale: 2.0 # so that an undecided router lets a recursion add all that its layers would
trainer:
  max_steps: {scratch: 600, fine_tune: 1100}
