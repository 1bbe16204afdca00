# Muon with the weight decay that several passes over a small text need.
defaults:
  - muon

lr: {scratch: 1.2e-2, fine_tune: 3e-3}
weight_decay: 0.2
adamw_lr_ratio: 0.6
