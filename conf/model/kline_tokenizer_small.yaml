# Sized for two cores.
_target_: lmtrain.kline.tokenizer_config.TokenizerConfig
width: 64
heads: 2
layers: 1
dropout: 0.0
s1_bits: 10
s2_bits: 10
beta: 0.001
zeta: 0.01
