# Arguments of Lightning's Trainer. Those not listed here can be set too.
max_steps: null
accelerator: auto
devices: 1
num_nodes: 1
strategy: ddp # or fsdp; for several devices
precision: auto
accumulate_grad_batches: 1
gradient_clip_val: 1.0
log_every_n_steps: 20
