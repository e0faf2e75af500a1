# FineWeb-Edu, 1.07B parameters, sharded. This recipe has not been trained: its rates are guesses.
#   python prepare.py config/data/fineweb_edu.py
#   torchrun --nproc_per_node=8 train.py config/1B.py
dataset = "fineweb_edu"
out_dir = "out/1B"
fsdp = True

n_layer = 20
n_head = 16
n_embd = 2048
block_size = 2048

batch_size = 4
gradient_accumulation_steps = 64  # 524,288 tokens an update
max_iters = 19_000  # about one pass over the 10 billion tokens
learning_rate = 4e-4
warmup_iters = 700

eval_interval = 500
eval_iters = 64
