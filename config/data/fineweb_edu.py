# The 10-billion-token sample of FineWeb-Edu: about 20 GB of shards, or less with --max_tokens.
input = "hf:HuggingFaceFW/fineweb-edu"
subset = "sample-10BT"
val_fraction = 0.001
vocab_size = 32_000
tokenizer_sample_mb = 100
out_dir = "data/fineweb_edu"
