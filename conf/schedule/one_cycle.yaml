_target_: lmtrain.core.schedules.one_cycle
warmup: 0.03
div_factor: 10
