# TinyStories, 15.2M parameters. First: python prepare.py config/data/tinystories.py
dataset = "tinystories"
out_dir = "out/15M"

n_layer = 6
n_head = 6
n_embd = 288
block_size = 256

batch_size = 64
gradient_accumulation_steps = 8  # 131,072 tokens an update
max_iters = 100_000
learning_rate = 5e-4
min_lr = 0.0
warmup_iters = 1000

eval_interval = 2000
eval_iters = 100
patience = 15
