# Oscillators in place of the MLP, with all four switches on. First: python prepare.py config/data/fineweb_edu.py
dataset = "fineweb_edu"
out_dir = "out/oscillators"

variants = "oscillators"
rings = True
controllers = True
specialists = True
fractal_seed = True
n_layer = 10
n_head = 12
n_kv_head = 4
n_embd = 768
qk_norm = True
z_loss = 1e-4
block_size = 1024

batch_size = 8
gradient_accumulation_steps = 16
max_iters = 20_000
learning_rate = 3e-4
min_lr = 0.3 * learning_rate
warmup_iters = 1000
weight_decay = 0.01
eval_interval = 1000
