# The published Kronos-base.
_target_: lmtrain.kline.predictor_config.PredictorConfig
width: 832
heads: 16
ff_width: 2048
layers: 12
dropout: 0.0
