# Needs `pip install mlflow`. Runs share one store, which `mlflow ui` shows from the same folder.
mlflow:
  _target_: lightning.pytorch.loggers.MLFlowLogger
  experiment_name: lmtrain
  run_name: null # null: the run folder
  tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,sqlite:///mlflow.db}
