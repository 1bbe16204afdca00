_target_: lmtrain.core.optim.adamw
lr: auto # one of the next two, by init_from
scratch_lr: 1e-3
fine_tune_lr: 1e-4
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.01
