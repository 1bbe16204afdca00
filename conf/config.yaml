defaults:
  - _self_
  - model: null
  - data: null
  - optim: adamw
  - schedule: cosine
  - trainer: default
  - callbacks: null
  - loggers: null
  - experiment: null
  - sweep: null
  - debug: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run_dir: null # null: runs/EXPERIMENT/ID, where ID is a digest of the settings and the data
init_from: null # a run, checkpoint, model folder or hub name to fine-tune
seed: 0
tags: [] # words for your own use, which loggers get and which never change a run
minutes: null # the time for the whole run, which then measures this machine and chooses its own steps
epochs: null # the budget, where trainer.max_steps is not given
flops: null # likewise: training FLOPs, counted over the matmuls
epoch_limit: null # shortens an experiment's own budget on small data
eval_every: 500 # optimiser steps, or `epoch`
checkpoint_every: 500 # likewise
score_limit: auto # the most examples of each split in the final scoring; null: all
compile: auto
dry_run: false # true: print the settings, the size, and the expected time and memory, and train nothing

# Choose files of these groups, as in loggers=[csv,wandb], or name any class: callbacks.mine._target_=my.Callback
callbacks: {}
loggers: {}

early_stopping:
  patience: null # validations in a row without a new best
  target: null # a value of the monitored metric

# A run keeps everything in its own folder, so Hydra needs none.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .
  help:
    template: |
      Train a model: python -m lmtrain.run experiment=NAME [name=value ...]

        experiment=kline_tokenizer data.path=candles.csv     turns candles into tokens
        experiment=kline_forecaster data.path=candles.csv    forecasts the range of prices
        experiment=kline_predictor data.path=candles.csv     forecasts with a Kronos predictor
        experiment=transformer_lm data.path=book.txt         writes text, or chats
        experiment=mor_lm data.path=book.txt                 writes text, with Mixture-of-Recursions
        experiment=transformer_mlm data.path=book.txt        fills gaps in text, and embeds it
        experiment=text_classifier data.path=labelled.csv    labels texts
        experiment=seq2seq data.path=pairs.tsv               translates

      Add minutes=5 to set the time, dry_run=true to see the plan, or -m seed=1,2 for a sweep.
      Add --cfg job to print an experiment's settings, and --config-dir FOLDER for experiments of your own.

      Choose one file of a group with group=NAME:

      $APP_CONFIG_GROUPS
