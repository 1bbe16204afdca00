# The published Kronos-mini.
_target_: lmtrain.kline.predictor_config.PredictorConfig
width: 256
heads: 4
ff_width: null # twice the width
layers: 4
dropout: 0.0
