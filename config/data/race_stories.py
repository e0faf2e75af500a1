# The tokenizer of the stories race, and about as much of TinyStories (Eldan and Li, 2023) as the race was run on.
# --input and --val_input name local text instead.
input = "hf:roneneldan/TinyStories"
max_tokens = 4_000_000
vocab_size = 4096
out_dir = "data/race_stories"
