# TinyStories (Eldan and Li, 2023) with the small vocabulary of config/260K.py.
input = "hf:roneneldan/TinyStories"
val_split = "validation"
vocab_size = 512
out_dir = "data/tinystories_512"
