# Sized for two cores.
_target_: lmtrain.kline.predictor_config.PredictorConfig
width: 64
heads: 2
layers: 2
dropout: 0.0
