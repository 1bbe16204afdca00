# Sized for two cores, where depth buys more than width.
_target_: lmtrain.kline.tokenizer_config.TokenizerConfig
width: 48
heads: 2
layers: 2
dropout: 0.0
s1_bits: 10
s2_bits: 10
