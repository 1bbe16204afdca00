_target_: lmtrain.core.optim.shampoo
lr: {scratch: 1.3e-2, fine_tune: 5e-4}
momentum: 0.97
weight_decay: 0.03
# Norms, biases and embeddings get AdamW.
adamw_lr_ratio: 0.4
betas: [0.9, 0.99]
eps: 1e-8
