# Sized for two cores.
_target_: lmtrain.text.config.TransformerConfig
width: 128
heads: 4
layers: 3
dropout: 0.0
