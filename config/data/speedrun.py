# race_stories.py with twice the vocabulary, which costs little with the sampled softmax of config/speedrun.py.
# --input and --val_input name local text instead.
input = "hf:roneneldan/TinyStories"
max_tokens = 4_000_000
vocab_size = 8192
out_dir = "data/speedrun"
