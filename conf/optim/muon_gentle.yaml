# Muon at the lower rate that the forecaster's noisy targets need.
defaults:
  - muon

lr: {scratch: 3e-3, fine_tune: 5e-4}
adamw_lr_ratio: 0.6
