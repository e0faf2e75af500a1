# The stories race of docs/benchmarks.md: about 1 bit a byte on TinyStories, as soon as two CPU cores can.
dataset = "race_stories"
out_dir = "out/race_stories"

# With seconds to spend, a narrow model that sees more tokens beats a wider one.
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
max_iters = 560
optimizer = "muon"
muon_lr = 0.022
muon_momentum = 0.9
learning_rate = 0.03  # for embeddings and head, which want far more than AdamW's usual rate
beta1 = 0.6
beta2 = 0.99
weight_decay = 0.0
schedule = "wsd"
warmup_iters = 10
decay_fraction = 0.7
min_lr = 0.0

eval_interval = 0
eval_iters = 8
log_interval = 50
