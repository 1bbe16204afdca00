# @package _global_
defaults:
  - override /model: kline_tokenizer_small
  - override /data: kline
  - override /optim: shampoo
  - override /schedule: hold_decay

module: lmtrain.kline.tokenizer_module.TokenizerModule
eval_every: 100
checkpoint_every: 200
model:
  codes: {scratch: fitted, fine_tune: kept}
  # The rest is for codes=learnt. Upstream's quantiser (0.05, 0.05, 0, 0) costs both accuracy and codebook use.
  beta: 0.0
  zeta: 0.01
  sharpness: 1.5
  # These would rearrange the codes of a model that was trained without them.
  decorrelation: {scratch: 1.0, fine_tune: 0.0}
  evenness: {scratch: 0.02, fine_tune: 0.0}
data:
  batch_size: 24
trainer:
  max_steps: 400
