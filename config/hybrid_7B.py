# State-space layers and local attention, in the shape of a 7B transformer. This preset has not been trained.
# 19 of its 32 blocks have no MLP, so it has 5.5B parameters; --dry_run gives the count and the memory for each GPU.
#   python prepare.py --input=corpus.jsonl --domain_field=domain --vocab_size=32000 --out_dir=data/mixed
#   torchrun --nproc_per_node=8 train.py config/hybrid_7B.py
dataset = "mixed"
out_dir = "out/hybrid_7B"
fsdp = True
activation_checkpointing = True

variants = "ssm,domain"
n_layer = 32
n_head = 32
n_embd = 4096
mlp_hidden = 4 * n_embd
window = 512
block_size = 16_384

curriculum = [  # (where the stage ends, as a fraction of the run; each domain's share of its tokens)
    (0.2, {"stories": 1.0}),
    (0.5, {"stories": 0.6, "code": 0.3, "maths": 0.1}),
    (0.8, {"stories": 0.3, "code": 0.4, "maths": 0.3}),
    (1.0, {"stories": 0.2, "code": 0.3, "maths": 0.5}),
]

batch_size = 1
gradient_accumulation_steps = 64  # 1,048,576 tokens an update
max_iters = 100_000
learning_rate = 3e-4
warmup_iters = 2000

eval_interval = 1000
eval_iters = 64
