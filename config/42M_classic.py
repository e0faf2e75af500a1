# The recipe of 42M.py with the GPT-2 block and sinusoidal positions.
dataset = "tinystories"
out_dir = "out/42M_classic"

variants = "classic"
positions = "sinusoidal"
n_layer = 8
n_head = 8
n_embd = 512
block_size = 256

batch_size = 32
gradient_accumulation_steps = 16  # 131,072 tokens an update
max_iters = 100_000

learning_rate = 5e-4
min_lr = 0.0
warmup_iters = 1000
beta1 = 0.9
beta2 = 0.95
weight_decay = 0.1
grad_clip = 1.0

eval_interval = 2000
eval_iters = 100
patience = 15
