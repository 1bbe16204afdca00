"""What any model of future candles gets. Nothing here knows a particular model.

A model supplies a `futures.Forecaster`, its trained class extends `trained.ForecastModel`, and its LightningModule
extends `module.ForecastModule`. A forecast then takes its `times`, and becomes `tables` and a `portfolio`'s risk. An
evaluation is a `walk` forward beside the `rivals`, which ends in `scores`. There are also an `update`, a `backtest`
and `pictures`.
"""
