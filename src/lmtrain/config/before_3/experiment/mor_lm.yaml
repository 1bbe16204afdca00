# @package _global_
defaults:
  - transformer_lm
  - override /model: mor

module: lmtrain.text.modules.RecursiveModule
# Routing saves most in attention, and its own cost is the same for any batch.
data:
  context: 256
  batch_size: 8
trainer:
  max_steps: 840
