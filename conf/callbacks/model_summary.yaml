# A table of the layers and their weights, before the first step.
model_summary:
  _target_: lightning.pytorch.callbacks.ModelSummary
  max_depth: 3
