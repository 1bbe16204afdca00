# @package _global_
defaults:
  - mor_lm

model:
  router: my_router.TwoLayers
