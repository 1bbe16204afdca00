_target_: lmtrain.kline.forecaster_config.ForecasterConfig
width: 32
heads: 2
layers: 1
dropout: 0.0
