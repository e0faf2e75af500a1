# TinyStories, 109.5M parameters. First: python prepare.py config/data/tinystories.py
dataset = "tinystories"
out_dir = "out/110M"

n_layer = 12
n_head = 12
n_embd = 768
block_size = 1024

batch_size = 16
gradient_accumulation_steps = 8  # 131,072 tokens an update
max_iters = 100_000
learning_rate = 5e-4
min_lr = 0.0
warmup_iters = 1000

eval_interval = 2000
eval_iters = 100
patience = 15
