# %% [markdown]
# # A tour of wrenlm
#
# Prepare a text, train on it for a minute, plot the loss, sample, and look inside one attention head.
# It needs `pip install matplotlib`. From the top of the repo, run `python -m docs.tour`, or in Jupyter or Colab
# `%run -m docs.tour`. Each `# %%` starts a cell, which editors such as VS Code can run by itself.

# %%
import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch

from model import Context
from parts.checkpoint import load_model
from parts.generation import Generator
from parts.sampling import Sampling

TEXT = ""  # Name your own file here. Without one, prepare.py reads the source of Python's standard library.
PROMPT = "def area(width, height):\n    return width * height\n\ndef volume(width,"
RUN = Path("out/tour")

# %% [markdown]
# ## Prepare and train
#
# `prepare.py` trains a tokenizer and stores the text as token ids. `train.py` then picks a model for one minute.

# %%
subprocess.run([sys.executable, "prepare.py", f"--input={TEXT}", "--out_dir=data/tour"], check=True)
subprocess.run([sys.executable, "train.py", "--dataset=tour", f"--out_dir={RUN}", "--budget_minutes=1"], check=True)

# %% [markdown]
# ## The loss
#
# The loss is minus the log of the probability that the model gave to the right next token.

# %%
lines = [json.loads(line) for line in (RUN / "metrics.jsonl").read_text().splitlines()]
figure, axes = plt.subplots()
axes.plot([line["step"] for line in lines], [line["loss"] for line in lines], label="a training batch")
axes.plot(lines[-1]["step"], lines[-1]["val_loss"], "o", label="held-out text")
axes.set(xlabel="step", ylabel="loss")
axes.legend()
figure.savefig(RUN / "loss.png")

# %% [markdown]
# ## A sample

# %%
model, tokenizer = load_model(str(RUN), device="cpu")
generator = Generator(model, tokenizer, Sampling(temperature=0.7), seed=1)
generator.ingest(PROMPT)
print(PROMPT + "".join(texts[0] for texts in generator.stream(60)))

# %% [markdown]
# ## One head's attention
#
# The model never stores its attention weights, so this cell computes them again: softmax(Q K^T / sqrt(D)).
# Head 0 of the last block starts as an induction head (see `extras/head_start.py`). When a token occurs for the second
# time, look for attention on the token that followed it the first time.

# %%
ids = tokenizer.encode(PROMPT).tolist()
ctx = Context(torch.tensor([ids]))
*earlier_blocks, block = model.blocks
attention = block.get_submodule("attention")
rotary = attention.get_submodule("rotary")
with torch.no_grad():
    x = model.embedding(ctx.tokens)  # (1, T, C)
    for earlier in earlier_blocks:
        x = earlier(x, ctx)
    q, k, _ = attention.project(block.get_submodule("attention_norm")(x), ctx)  # type: ignore[operator]
    q = rotary(q, ctx.positions)[0, :, 0]  # (T, D) for head 0
    k = rotary(k, ctx.positions)[0, :, 0]
    scores = q @ k.T / q.size(-1) ** 0.5  # (T, T)
    is_later = torch.ones_like(scores, dtype=torch.bool).triu(1)
    weights = scores.masked_fill(is_later, -torch.inf).softmax(-1)

labels = [repr(tokenizer.decode([token])) for token in ids]
figure, axes = plt.subplots(figsize=(8, 8), layout="constrained")
axes.imshow(weights)
axes.set_xticks(range(len(ids)), labels, rotation=90, parse_math=False)
axes.set_yticks(range(len(ids)), labels, parse_math=False)
axes.set(xlabel="attends to this token", ylabel="this token")
figure.savefig(RUN / "attention.png")
print(f"the pictures are in {RUN}")
plt.show()
