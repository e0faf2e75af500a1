# TinyStories, 260K parameters with a vocabulary of 512. First: python prepare.py config/data/tinystories_512.py
dataset = "tinystories_512"
out_dir = "out/260K"

n_layer = 5
n_head = 8
n_kv_head = 4
n_embd = 64
mlp_hidden = 172
block_size = 512

batch_size = 32
gradient_accumulation_steps = 4
max_iters = 100_000
learning_rate = 1e-3
min_lr = 0.0
warmup_iters = 1000

eval_interval = 2000
eval_iters = 100
patience = 15
