_target_: lmtrain.core.schedules.cosine
warmup: 0.05
floor: 0.0
