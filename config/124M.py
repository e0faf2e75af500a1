# GPT-2's 124M model on OpenWebText, with nanoGPT's default settings. It has not been trained here.
# nanoGPT's own data/openwebtext folder opens as it is. Otherwise, first:
#   python prepare.py --input=hf:Skylion007/openwebtext --tokenizer=openai-community/gpt2 \
#       --val_fraction=0.0005 --out_dir=data/openwebtext
dataset = "openwebtext"
out_dir = "out/124M"

variants = "classic"
n_layer = 12
n_head = 12
n_embd = 768
block_size = 1024

batch_size = 12
gradient_accumulation_steps = 40  # 491,520 tokens an update, on any number of GPUs
max_iters = 600_000

learning_rate = 6e-4  # min_lr follows, at a tenth
warmup_iters = 2000

eval_interval = 1000
eval_iters = 200
