"""What any model of future candles gets: times, tables, portfolios, rivals, verdicts, updates, backtests and pictures.

A model supplies a `forecaster.Forecaster`, and its trained class extends `trained.ForecastModel`.
"""
