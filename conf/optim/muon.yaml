_target_: lmtrain.core.optim.muon
lr: auto # one of the next two, by init_from
scratch_lr: 1e-2
fine_tune_lr: 5e-4
momentum: 0.95
weight_decay: 0.0
# The weights outside the blocks' matrices get AdamW.
adamw_lr_ratio: 0.4
betas: [0.9, 0.99]
eps: 1e-8
