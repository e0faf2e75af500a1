# 42M.py with the races' recipe: Muon, QK-norm, a higher rate for the embeddings, and a long linear warmdown.
# That recipe was tuned at about 1M parameters. This preset has not been trained: its rates are guesses, and it is not
# known how many of 42M.py's 100,000 updates it saves.
dataset = "tinystories"
out_dir = "out/42M_fast"

n_layer = 8
n_head = 8
n_embd = 512
block_size = 256
qk_norm = True

batch_size = 32
gradient_accumulation_steps = 16
max_iters = 20_000
optimizer = "muon"
muon_lr = 0.01
learning_rate = 3e-3
weight_decay = 0.02  # a long run of Muon needs some, or the weights grow without bound
schedule = "wsd"
warmup_iters = 200
decay_fraction = 0.6
min_lr = 0.0

eval_interval = 1000
eval_iters = 100
