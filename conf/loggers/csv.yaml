# Every charted value, in csv/version_N/metrics.csv of the run folder.
csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: csv
