_target_: lmtrain.kline.forecaster_data.ForecasterData
path: null # null: the sample of five US stocks
val_path: null
test_path: null
columns: null # this and the next four say how to read an ambiguous file; a refusal names the one that it needs
date_order: null # dmy, mdy or ymd
decimal: null # point or comma
encoding: null
symbol: null # of files that name none
timezone: null # for times with an offset; null: UTC
adjust: true # whether to take splits and dividends out of earlier prices
splits: null # a file of symbol,date,ratio, where no column gives them
repair: true # false takes the file at its word, bad ticks and all
drop_fillers: true # flat rows while the market is shut, and a last row for the running period
events: null # a file of time,event,symbol, for what is known ahead
covariates: null # further columns that are known up to the origin, as [vix,funding]
covariates_path: null # a second table that holds them
val_ratio: 0.15
test_ratio: 0.15
val_start: null # a cut date, in place of the ratio
test_start: null
lookback: 1024 # the candles that give a symbol's usual volatility
context: 128 # the latest of them, which the network reads one by one
horizon: 10
batch_size: 16
val_limit: 128 # windows in each validation during training
workers: 0
