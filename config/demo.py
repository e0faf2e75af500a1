# Python's standard library with the races' recipe. `make demo` trains to a budget instead.
dataset = "stdlib"
out_dir = "out/demo"

n_layer = 2
n_head = 3
n_embd = 96
mlp_hidden = 192
block_size = 128
qk_norm = True
tie_embeddings = False
rope_theta = 500
init_std = 0.04

batch_size = 24
max_iters = 900
optimizer = "muon"
muon_lr = 0.02
muon_momentum = 0.9
learning_rate = 0.03
beta1 = 0.6
beta2 = 0.99
weight_decay = 0.0
schedule = "wsd"
warmup_iters = 10
decay_fraction = 0.7
min_lr = 0.0

eval_interval = 150
eval_iters = 6
log_interval = 25
