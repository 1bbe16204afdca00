# GPT-2's size, with a vocabulary of 50,304.
_target_: lmtrain.text.config.TransformerConfig
width: 768
heads: 12
layers: 12
ff_width: 2048
dropout: 0.0
