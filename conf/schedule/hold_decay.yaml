_target_: lmtrain.core.schedules.hold_decay
warmup: 0.02
decay: 0.7
floor: 0.0
