# For a rate that is too high to hold.
defaults:
  - hold_decay

decay: 0.9
