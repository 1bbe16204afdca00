# @package _global_
# Searches the learning rate, and any other setting given as interval(...), range(...) or a list of choices.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    n_trials: 12
    n_jobs: 1 # trials drawn at once, for a launcher that runs them side by side
    direction: minimize
    sampler:
      seed: 0 # so the same command draws the same trials, and finds the finished ones
      n_startup_trials: 4
    params:
      ++optim.lr: tag(log, interval(3e-4, 3e-2))
