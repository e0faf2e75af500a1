# Fine-tune SmolLM2-135M on your text; it needs: pip install safetensors tokenizers. First:
#   python prepare.py --input=YOUR_TEXT --tokenizer=HuggingFaceTB/SmolLM2-135M --out_dir=data/finetune
# With --variants=lora --learning_rate=1e-3 it takes under half the memory.
init_from = "HuggingFaceTB/SmolLM2-135M"
dataset = "finetune"
out_dir = "out/finetune"

block_size = 256
batch_size = 4
max_iters = 40  # minutes on a CPU; with a GPU and enough text, raise it
learning_rate = 2e-4
warmup_iters = 5
weight_decay = 0.0
eval_interval = 20
eval_iters = 8
