# Charts of a GPU's memory. For those of a CPU, install psutil.
device_stats:
  _target_: lightning.pytorch.callbacks.DeviceStatsMonitor
