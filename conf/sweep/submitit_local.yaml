# @package _global_
# submitit without a cluster, to try a sweep: all jobs at once, on this machine.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 240
