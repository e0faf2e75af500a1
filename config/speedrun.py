# The stories race again, with all that wins on the clock: see docs/benchmarks.md. It exports only with its code.
# First: python prepare.py config/data/speedrun.py
dataset = "speedrun"
out_dir = "out/speedrun"

variants = "speedrun"
n_layer = 2
n_head = 2
n_embd = 64
mlp_hidden = 160
block_size = 128
tie_embeddings = False
rope_theta = 500
init_std = 0.04

sampled_softmax = 1024
batch_size = 12
max_iters = 580
optimizer = "muon"
muon_lr = 0.02
muon_momentum = 0.9
muon_split = True
learning_rate = 0.035  # for the head; embeddings and tables take three times this
beta1 = 0.5
beta2 = 0.998
weight_decay = 0.0
grad_clip = 0.0
schedule = "wsd"
warmup_iters = 10
decay_fraction = 0.6
min_lr = 0.0

eval_interval = 0
eval_iters = 8
log_interval = 50
