# Latent attention with a sliding window, for a context of 2,048. First: python prepare.py config/data/fineweb_edu.py
dataset = "fineweb_edu"
out_dir = "out/long_context"

variants = "latent"
n_layer = 8
n_head = 8
n_kv_head = 2
n_embd = 512
d_latent = 128
mlp_hidden = 1792  # 3.5 times n_embd
window = 1024
block_size = 2048

batch_size = 8
gradient_accumulation_steps = 8
max_iters = 20_000
learning_rate = 5e-4
warmup_iters = 1000
eval_interval = 1000
