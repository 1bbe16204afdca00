# @package _global_
# A SLURM job for each. One that reaches its time limit saves, and is queued again.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    timeout_min: 240
    cpus_per_task: 4
    gpus_per_node: 1 # null for a cluster without GPUs
    max_num_timeout: 20
