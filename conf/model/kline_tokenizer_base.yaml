# The published Kronos tokenizer: 3,958,042 parameters.
_target_: lmtrain.kline.tokenizer_config.TokenizerConfig
width: 256
heads: 4
layers: 3
dropout: 0.0
s1_bits: 10
s2_bits: 10
