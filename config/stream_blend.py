# Four Hub datasets, blended as they stream, with no prepare step. The tokenizer needs: pip install tokenizers
dataset = {
    "hf:openbmb/Ultra-FineWeb-L3:Ultra-FineWeb-L3-en-Multi-Style-Synthetic": 0.35,
    "hf:HuggingFaceFW/fineweb-edu:sample-10BT": 0.25,
    "hf:HuggingFaceTB/finemath:finemath-4plus": 0.25,
    "hf:nvidia/Nemotron-Pretraining-Specialized-v1.1:Nemotron-Pretraining-Formal-Logic": 0.15,
}
tokenizer = "HuggingFaceTB/SmolLM2-135M"
out_dir = "out/stream_blend"

n_layer = 8
n_head = 8
n_embd = 512
block_size = 1024

batch_size = 16
gradient_accumulation_steps = 8
max_iters = 20_000
learning_rate = 5e-4
warmup_iters = 1000
eval_interval = 1000
