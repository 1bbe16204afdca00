# Muon for a budget of a few hundred steps: a high rate, and a momentum that soon forgets.
defaults:
  - muon

lr: {scratch: 3e-2, fine_tune: 2e-3}
momentum: 0.85
weight_decay: 0.1
