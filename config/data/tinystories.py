# TinyStories (Eldan and Li, 2023), with its own validation split.
input = "hf:roneneldan/TinyStories"
val_split = "validation"
vocab_size = 32_000
tokenizer_sample_mb = 200  # the stories use few words, so it takes much text to find this many pieces
out_dir = "data/tinystories"
