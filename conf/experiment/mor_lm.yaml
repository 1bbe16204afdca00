# @package _global_
defaults:
  - transformer_lm
  - override /model: mor

module: lmtrain.text.modules.RecursiveModule
