"""What any model of future candles gets: times, calibration, baselines, scores, tables and pictures.

A model supplies a `forecaster.PathSampler`, and its trained class extends `trained.ForecastModel`.
"""
