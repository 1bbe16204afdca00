_target_: lmtrain.core.optim.muon
lr: {scratch: 1e-2, fine_tune: 5e-4}
momentum: 0.95
weight_decay: 0.0
# The weights outside the blocks' matrices get AdamW.
adamw_lr_ratio: 0.4
betas: [0.9, 0.99]
eps: 1e-8
