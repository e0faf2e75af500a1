# A character-level model of Shakespeare, 10.6M parameters, sized for a GPU. On a CPU try race_shakespeare.py.
# config/data/shakespeare_char.py says where to get the text.
dataset = "shakespeare_char"
out_dir = "out/shakespeare_char"

n_layer = 6
n_head = 6
n_embd = 384
block_size = 256
dropout = 0.2  # a megabyte of text is soon learnt by heart

batch_size = 64
max_iters = 5000
beta2 = 0.99
eval_iters = 0
patience = 5
