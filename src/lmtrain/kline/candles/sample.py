"""The candles that a run takes when it is given none."""

from importlib.resources import files

SAMPLE_CREDIT = "daily candles of five US stocks (Quandl WIKI Prices, public domain, from bokeh-sampledata)"


def sample_path() -> str:
    """Return the path of the sample candles: daily ones of five US stocks, in a gzipped CSV file."""
    return str(files("bokeh_sampledata") / "_data/stocks.csv.gz")
