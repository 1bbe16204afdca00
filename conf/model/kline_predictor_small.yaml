# The published Kronos-small.
_target_: lmtrain.kline.predictor_config.PredictorConfig
width: 512
heads: 8
ff_width: null # twice the width
layers: 8
dropout: 0.0
