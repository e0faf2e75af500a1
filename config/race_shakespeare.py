# The Shakespeare race of docs/benchmarks.md: a loss below 1.898 on characters, as soon as two CPU cores can.
dataset = "shakespeare_char"
out_dir = "out/race_shakespeare"

n_layer = 2
n_head = 2
n_embd = 64
mlp_hidden = 128
block_size = 64
window = 8  # this early there is nothing to be had from farther back, and looking there slows learning
qk_norm = True
tie_embeddings = False
rope_theta = 100
init_std = 0.06

batch_size = 24
max_iters = 230
optimizer = "muon"
muon_lr = 0.03
muon_momentum = 0.8
learning_rate = 0.03  # for embeddings and head
beta1 = 0.7
weight_decay = 0.0
schedule = "wsd"
warmup_iters = 5
decay_fraction = 0.6
min_lr = 0.0

eval_interval = 0
eval_iters = 4
log_interval = 50
