# Sized for two cores: a first layer, a shared one run up to four times, and a last.
_target_: lmtrain.text.config.RecursiveConfig
width: 96
heads: 3
layers: null # as run; null: the nearest to 6 that fits the sharing
recursions: 4
sharing: middle_cycle
routing: expert
cache: per_recursion
dropout: 0.0
