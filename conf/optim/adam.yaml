_target_: lmtrain.core.optim.adam
lr: {scratch: 1e-3, fine_tune: 1e-4}
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.0
