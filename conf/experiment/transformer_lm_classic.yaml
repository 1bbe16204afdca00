# @package _global_
defaults:
  - override /model: transformer
  - override /data: text
  - override /optim: adamw
  - override /schedule: constant

module: lmtrain.text.modules.LanguageModule
epochs: 1
model:
  _target_: lmtrain.text.config.ClassicConfig
  width: 256
  heads: 4
  layers: 4
  dropout: 0.1
data:
  hub: Skylion007/openwebtext
  split: train[:5%]
  mode: documents
  vocab_size: 8000
  min_frequency: 2
  tokenizer_min_chars: 100
  context: 256
  batch_size: 32
optim:
  lr: 3e-4
trainer:
  gradient_clip_val: null
