# Sized for two cores, where depth buys more than width.
_target_: lmtrain.kline.tokenizer_config.TokenizerConfig
width: 32
heads: 1
layers: 3
dropout: 0.0
s1_bits: 10
s2_bits: 10
