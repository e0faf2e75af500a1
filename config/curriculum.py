# From stories toward code and maths, for records such as {"text": "...", "domain": "code"}. First:
#   python prepare.py --input=corpus.jsonl --domain_field=domain --out_dir=data/mixed
dataset = "mixed"
out_dir = "out/curriculum"

curriculum = [  # (where the stage ends, as a fraction of the run; each domain's share of its tokens)
    (0.2, {"stories": 1.0}),
    (0.5, {"stories": 0.6, "code": 0.3, "maths": 0.1}),
    (0.8, {"stories": 0.3, "code": 0.4, "maths": 0.3}),
    (1.0, {"stories": 0.2, "code": 0.3, "maths": 0.5}),
]
