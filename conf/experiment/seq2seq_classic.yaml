# @package _global_
defaults:
  - override /model: gru
  - override /data: parallel
  - override /optim: adam
  - override /schedule: constant

module: lmtrain.translation.module.TranslationModule
epochs: 10
eval_every: epoch
checkpoint_every: epoch
model:
  embedding: 256
  width: 512
  bidirectional: false
  attention: false
  tie_embeddings: false
  dropout: 0.0
  label_smoothing: 0.0
  teacher_forcing: 0.5
data:
  vocabulary: words
  vocab_size: 30000
  batch_tokens: null
  batch_size: 32
optim:
  lr: 1e-3
trainer:
  gradient_clip_val: 1.0
