# Sized for two cores.
_target_: lmtrain.kline.predictor_config.PredictorConfig
width: 64
heads: 2
layers: 2
dropout: 0.0
learn_calendar: false # on a month or two of candles, it learns the dates by heart
