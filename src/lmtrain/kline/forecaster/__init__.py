"""The forecaster: a network that forecasts volatility and drift from moves, and the paths around them."""
