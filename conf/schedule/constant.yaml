_target_: lmtrain.core.schedules.constant
