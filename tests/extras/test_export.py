"""Exports against their real consumers, and models that come in from transformers."""

import json
import shutil
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
import yaml
from helpers import AWKWARD, Process, column, fork_with, randomised, run, saved, snapshot, stories, train
from llama_cpp_programs import llama_cpp, llama_cpp_greedy
from markdown_it import MarkdownIt

from extras.export.card import model_card
from parts.checkpoint import load_model
from parts.generation import Generator
from parts.sampling import Sampling

SHAPES = {
    "tied": {},
    "grouped": {"n_kv_head": 2, "tie_embeddings": False},
    "window": {"window": 20},
    "qk_norm": {"qk_norm": True, "n_kv_head": 1},
    "both": {"qk_norm": True, "window": 20, "rope_theta": 500, "qkv_bias": True},
    "biases": {"qkv_bias": True},
    "llama3": {"head_dim": 16, "rope_scaling": [8, 1, 4, 64]},
    "gpt2": {"variants": "classic"},
    "sinusoids": {"variants": "classic,jepa,mtp", "positions": "sinusoidal", "tie_embeddings": False},
}
GREEDY = {"temperature": 0, "max_new_tokens": 70}
TEXTS = AWKWARD + stories(3, seed=4)


@pytest.fixture(scope="module")
def runs(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def get(name):
        if not (folder / name).exists():
            train(dataset, folder / name, n_head=4, block_size=96, max_iters=60, eval_interval=0, **SHAPES[name])
        return folder / name

    return get


def assert_transformers_agrees(source, folder, texts):
    model, tokenizer = load_model(str(source))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = torch.randint(tokenizer.vocab_size, (2, 96))
    torch.testing.assert_close(theirs(tokens).logits, model.logits(tokens), atol=1e-4, rtol=0)
    for text in texts:
        ids = [tokenizer.boundary_id] * (tokenizer.boundary_id is not None) + tokenizer.encode(text).tolist()
        assert their_tokenizer(text).input_ids == ids and their_tokenizer.decode(ids, skip_special_tokens=True) == text
    ids = theirs.generate(**their_tokenizer("A fox", return_tensors="pt"), max_new_tokens=60, do_sample=False)[0]
    generator = Generator(model, tokenizer, Sampling(temperature=0))
    generator.ingest("A fox")
    ours = "".join(texts[0] for texts in generator.stream(60))
    assert "A fox" + ours == their_tokenizer.decode(ids, skip_special_tokens=True)
    back, same_tokenizer = load_model(str(folder))
    assert (
        torch.equal(back.logits(tokens), model.logits(tokens)) and same_tokenizer.fingerprint == tokenizer.fingerprint
    )


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "qk_norm"])
def test_hf(runs, tmp_path, name):
    process = run("export.py", ckpt=runs(name), format="hf", out=tmp_path)
    assert ("leaving out jepa" in process.err) == (name == "sinusoids")
    assert_transformers_agrees(runs(name), tmp_path, TEXTS)


@pytest.mark.parametrize("kind", ["char", "lengthmax", "no boundary"])
def test_hf_with_other_tokenizers(corpus, char_dataset, tmp_path, kind):
    if kind != "no boundary":
        run("prepare.py", input=corpus, out_dir=tmp_path / "data", tokenizer=kind, vocab_size=330)
    train(
        char_dataset if kind == "no boundary" else tmp_path / "data",
        tmp_path / "run",
        block_size=96,
        max_iters=60,
        eval_interval=0,
    )
    run("export.py", ckpt=tmp_path / "run", out=tmp_path / "hf")
    assert_transformers_agrees(
        tmp_path / "run", tmp_path / "hf", TEXTS if kind == "lengthmax" else [" A\n\n fox ", *stories(3)]
    )
    for target in ("gguf", "llama2c"):
        Process("export.py", ckpt=tmp_path / "run", format=target, out=tmp_path / "no").is_refused(target, "tokenizer")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grouped", "qk_norm", "biases", "llama3", "gpt2", "sinusoids"])
def test_gguf_in_llama_cpp(runs, tmp_path, name):
    model, tokenizer = tmp_path / "f32.gguf", load_model(str(runs(name)))[1]
    for dtype in ("f32", "f16", "q8_0"):
        run("export.py", ckpt=runs(name), format="gguf", out=tmp_path / f"{dtype}.gguf", dtype=dtype, ollama=False)
    for text in [text for text in TEXTS if text and "\u2581" not in text and "\0" not in text]:
        ids = llama_cpp("llama-tokenize", model, text, "--ids", "--no-parse-special")
        assert json.loads(ids) == [1, *tokenizer.encode(text)]
    for prompt in ("A fox", "My sister hid two apples. The end"):
        assert (
            llama_cpp_greedy(model, prompt, 70) + "\n"
            == " " + run("sample.py", ckpt=runs(name), start=prompt, **GREEDY).out
        )
    for dtype in ("f16", "q8_0"):
        assert llama_cpp_greedy(tmp_path / f"{dtype}.gguf", "My sis", 2) == llama_cpp_greedy(model, "My sis", 2)


@pytest.mark.parametrize("dtype", ["f32", "f16", "q8_0"])
def test_gguf_in_transformers(runs, tmp_path, dtype):
    run("export.py", ckpt=runs("grouped"), format="gguf", out=tmp_path / "model.gguf", dtype=dtype)
    theirs, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf"),
        torch.randint(330, (1, 96)),
    )
    tolerance = {"f32": 1e-4, "f16": 0.02, "q8_0": 0.3}[dtype]
    torch.testing.assert_close(
        theirs(tokens).logits, load_model(str(runs("grouped")))[0].logits(tokens), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("name", ["tied", "grouped"])
def test_llama2c_files_read_by_their_format(runs, tmp_path, name):
    """The files' layout, run with RoPE as complex multiplication of neighbouring channels."""
    run("export.py", ckpt=runs(name), format="llama2c", out=tmp_path / "model.bin")
    (model, tokenizer), tokens = load_model(str(runs(name))), torch.randint(330, (96,))
    with open(tmp_path / "model.bin", "rb") as file:
        c, f, n, heads, kv_heads, vocab, length = struct.unpack("<7i", file.read(28))
        d = c // heads
        shapes = [(abs(vocab), c), (n, c), (n, c, c), (n, kv_heads * d, c), (n, kv_heads * d, c), (n, c, c), (n, c)]
        shapes += [(n, f, c), (n, c, f), (n, f, c), (c,), (length, d)] + [(-vocab, c)] * (vocab < 0)
        tensors = [torch.from_numpy(np.fromfile(file, "<f4", np.prod(shape))).view(shape) for shape in shapes]
        assert not file.read()
    turns = torch.polar(torch.ones(96, d // 2), torch.arange(96)[:, None] / 10000 ** (torch.arange(0, d, 2) / d))
    x = tensors[0][tokens]
    for norm1, wq, wk, wv, wo, norm2, w1, w2, w3 in zip(*tensors[1:10], strict=True):
        q, k, v = ((torch.rms_norm(x, (c,), norm1, 1e-5) @ w.T).view(96, -1, d).transpose(0, 1) for w in (wq, wk, wv))
        q, k = (torch.view_as_real(torch.complex(t[..., ::2], t[..., 1::2]) * turns).flatten(2) for t in (q, k))
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + y.transpose(0, 1).flatten(1) @ wo.T
        h = torch.rms_norm(x, (c,), norm2, 1e-5)
        x = x + (torch.nn.functional.silu(h @ w1.T) * (h @ w3.T)) @ w2.T
    logits = torch.rms_norm(x, (c,), tensors[10], 1e-5) @ tensors[-1 if vocab < 0 else 0].T
    torch.testing.assert_close(logits, model.logits(tokens[None])[0], atol=1e-4, rtol=0)
    with open(tmp_path / "model.tokenizer.bin", "rb") as file:
        longest, texts = (
            struct.unpack("<i", file.read(4))[0],
            [file.read(struct.unpack("<fi", file.read(8))[1]) for _ in range(330)],
        )
        assert not file.read() and longest == max(map(len, texts)) and texts[259:] == tokenizer.pieces[259:]


def test_what_a_format_cannot_hold_is_refused_with_a_way_out(runs, dataset, tmp_path):
    train(dataset, tmp_path / "hrm", variants="hrm", max_iters=1)
    train(dataset, tmp_path / "qwen2", qkv_bias=True, window=8, max_iters=1)
    for source, target, *words in [
        (tmp_path / "hrm", "hf", "hrm", "--with_code=True"),
        (tmp_path / "qwen2", "hf", "other than Qwen's", "--with_code=True"),
        (runs("window"), "gguf", "sliding window"),
        (runs("qk_norm"), "gguf", "Ollama", "--ollama=False"),
        (runs("both"), "llama2c", "sliding window; qk_norm; a rope_theta"),
        (runs("gpt2"), "llama2c", "classic"),
    ]:
        Process("export.py", ckpt=source, format=target, out=tmp_path / "out" / "model").is_refused(*words)
    assert not list((tmp_path / "out").iterdir())
    run("export.py", ckpt=runs("qk_norm"), format="gguf", out=tmp_path / "out", ollama=False)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.gguf"]


EDITS = {
    "tanh": ("F.silu(gate)", "torch.tanh(gate)"),
    "a mild soft cap": ("= self.head(hidden)", "= 1000 * torch.tanh(self.head(hidden) / 1000)"),
    "a logit scale": ("= self.head(hidden)", "= 1.002 * self.head(hidden)"),
    "a clamp that the run never reached": ("F.silu(gate) * up", "F.silu(gate.clamp(max=7)) * up"),
    "a wider MLP": ("MLP(config, config.mlp_hidden)", "MLP(config, 2 * config.mlp_hidden)"),
    "nothing": ("F.silu(gate)", "(gate * torch.sigmoid(gate))"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_the_model_is_refused(runs, tmp_path, edit):
    fork, out = fork_with(tmp_path, [EDITS[edit]]), tmp_path / "out"
    # Without its probe, the checkpoint does not say which code trained it.
    checkpoint = {key: value for key, value in saved(runs("tied")).items() if key != "probe"}
    if edit == "a wider MLP":
        checkpoint["settings"]["mlp_hidden"] //= 2
    torch.save(checkpoint, tmp_path / "run.pt")
    formats = [("gguf", "q8_0"), ("hf", "f32"), ("llama2c", "f32")]
    for target, dtype in formats if edit == "a mild soft cap" else formats[:1]:
        process = Process(
            "export.py", root=fork, ckpt=tmp_path / "run.pt", format=target, dtype=dtype, out=out / target
        )
        if edit == "nothing":
            process.succeeds()
        else:
            process.is_refused(
                "shape" if edit == "a wider MLP" else "does not compute what a llama model does", "--with_code"
            )
            assert not list(out.iterdir())


def test_a_run_trained_by_other_code_is_refused(runs, tmp_path):
    checkpoint = saved(runs("tied"))
    model = load_model(str(runs("tied") / "latest.pt"))[0]
    model.head.register_forward_hook(lambda layer, inputs, logits: 2 * logits)
    torch.save(checkpoint | {"probe": model.probe()}, tmp_path / "fork.pt")
    Process("export.py", ckpt=tmp_path / "fork.pt", out=tmp_path / "hf").is_refused("--allow_changed_model")
    assert not (tmp_path / "hf").exists()
    run("export.py", "--allow_changed_model", ckpt=tmp_path / "fork.pt", out=tmp_path / "hf")


def test_weights_that_overflow_f16_are_refused(runs, tmp_path):
    checkpoint = {key: value for key, value in saved(runs("tied")).items() if key != "probe"}
    checkpoint["model"]["blocks.0.mlp.out.weight"][0, 0] = 1e5
    torch.save(checkpoint, tmp_path / "large.pt")
    Process("export.py", ckpt=tmp_path / "large.pt", out=tmp_path / "hf", dtype="f16").is_refused("--dtype=f32")
    assert [path.name for path in tmp_path.iterdir()] == ["large.pt"]


@pytest.mark.parametrize("target", ["hf", "gguf", "llama2c"])
def test_only_overwrite_replaces_files_and_only_those_of_the_exports_names(runs, tmp_path, target):
    (tmp_path / "notes.txt").write_text("mine")
    written = run("export.py", ckpt=runs("tied"), format=target, out=tmp_path).out.splitlines()
    first = snapshot(tmp_path)
    Process("export.py", ckpt=runs("grouped"), format=target, out=tmp_path).is_refused("--overwrite")
    assert snapshot(tmp_path) == first
    run("export.py", "--overwrite", ckpt=runs("grouped"), format=target, out=tmp_path)
    changed = {str(tmp_path / name) for name, file in snapshot(tmp_path).items() if file != first[name]}
    assert changed == set(written) and len(changed) == len(first) - 1


def test_overwrite_spares_runs_datasets_and_what_a_loader_would_read(runs, dataset, tmp_path):
    mine, data = shutil.copytree(runs("tied"), tmp_path / "run"), shutil.copytree(dataset, tmp_path / "data")
    for _ in range(2):
        run("export.py", "--overwrite", ckpt=mine, format="llama2c", out=mine)
    (tmp_path / "fineweb_val_000000.bin").write_bytes(b"ids")
    before = snapshot(mine), snapshot(data)
    for target, out in [
        ("gguf", mine / "latest.pt"),
        ("llama2c", mine / "metrics.jsonl"),
        ("llama2c", data / "train_00000.bin"),
        ("llama2c", tmp_path / "fineweb_val_000000.bin"),
        ("hf", data),
    ]:
        Process("export.py", "--overwrite", ckpt=mine, format=target, out=out).is_refused("a run's or a dataset's")
    assert (snapshot(mine), snapshot(data)) == before
    (tmp_path / "chat_template.jinja").write_text("mine")
    Process("export.py", "--overwrite", ckpt=mine, out=tmp_path).is_refused("chat_template.jinja")


def test_the_card_has_the_runs_facts_as_text_and_no_local_name(runs, tmp_path):
    checkpoint, out = saved(runs("tied")), tmp_path / 'a|b"""\n# <c>'
    local = {"dataset": {"data/acme_merger": 1, "hf:acme/notes": 1}, "init_from": "acme/base", "optimizer": "x|y\nz"}
    torch.save(checkpoint | {"settings": checkpoint["settings"] | local}, tmp_path / "run.pt")
    run("export.py", ckpt=tmp_path / "run.pt", out=out)
    card, parameters = (out / "README.md").read_text(), load_model(str(runs("tied")))[0].parameters()
    facts = [f"{sum(map(torch.numel, parameters)):,}", f"{60 * 6 * 96:,} tokens", "60 of 60 steps"]
    assert all(fact in card for fact in [*facts, f"{column(runs('tied'), 'val_loss')[-1]:.4f}"]), card
    assert not any(b"acme" in file.read_bytes() for file in out.iterdir())
    html = MarkdownIt().enable("table").render(card)
    assert "<h1>a|b&quot;&quot;&quot; # &lt;c&gt;</h1>" in html and "<td>x|y z, " in html


def test_the_card_names_a_hub_repo_only_if_it_was_downloaded_and_is_public(runs, tmp_path, monkeypatch):
    asked = []

    def repo_info(repo, token, **_):
        asked.append(repo)
        assert token is False
        if "private" in repo:
            raise OSError("401")
        return SimpleNamespace(private=False)

    monkeypatch.setattr("huggingface_hub.repo_info", repo_info)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path)
    for downloaded in ("models--open--base", "datasets--open--text", "datasets--acme--private"):
        (tmp_path / downloaded).mkdir()
    checkpoint, names = saved(runs("tied")), ["hf:open/text@main:en", "hf:acme/private", "hf:acme/folder", "acme/data"]
    checkpoint["settings"] |= {"init_from": "open/base", "dataset": dict.fromkeys(names, 1)}
    card = model_card("mine", checkpoint, *load_model(str(runs("tied"))), with_code=False)
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "open/base"
    assert "open/text" in card and "acme" not in card and asked == ["open/base", "open/text", "acme/private"]


def test_a_transformers_folder_is_fine_tuned_or_refused_by_name(runs, dataset, corpus, tmp_path):
    sizes = {
        "vocab_size": 384,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    theirs = randomised(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=2)))
    theirs.save_pretrained(folder := tmp_path / "llama", max_shard_size="40KB")
    shutil.copy(dataset / "tokenizer.model", folder)
    tokens = torch.randint(384, (1, 96))
    torch.testing.assert_close(load_model(str(folder))[0].logits(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    run("prepare.py", input=corpus, tokenizer=folder, out_dir=tmp_path / "data")
    settings = {"max_iters": 20, "block_size": 32, "warmup_iters": 0, "eval_interval": 10}
    run("train.py", init_from=folder, dataset=tmp_path / "data", out_dir=tmp_path / "run", **settings)
    before = json.loads(run("evaluate.py", "--json", ckpt=folder, dataset=tmp_path / "data", block_size=32).out)["loss"]
    losses = column(tmp_path / "run", "val_loss")
    assert losses[0] == pytest.approx(before, abs=0.01) and losses[1] < losses[0]
    config = json.loads((folder / "config.json").read_text())
    for change, word in (({"rope_parameters": {"rope_type": "yarn"}}, "rope_scaling"), ({"model_type": "t5"}, "t5")):
        (folder / "config.json").write_text(json.dumps(config | change))
        Process("sample.py", ckpt=folder).is_refused(word)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
@torch.no_grad()
def test_published_models(name, tmp_path):
    (model, tokenizer), their_tokenizer = load_model(name), transformers.AutoTokenizer.from_pretrained(name)
    for text in TEXTS:
        assert (
            tokenizer.encode(text).tolist() == their_tokenizer.encode(text)
            and tokenizer.decode(tokenizer.encode(text)) == text
        )
    tokens = torch.tensor([their_tokenizer.encode(" ".join(stories(9)))[:100]])
    expected = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens).logits
    torch.testing.assert_close(model.logits(tokens), expected, atol=5e-4, rtol=1e-5)
    run("export.py", ckpt=name, format="gguf", out=tmp_path / "model.gguf")
    ours = run("sample.py", ckpt=name, start="In 1999 the wren", temperature=0, max_new_tokens=20).out
    assert llama_cpp_greedy(tmp_path / "model.gguf", "In 1999 the wren", 20) + "\n" == ours


@pytest.mark.slow
def test_a_nanogpt_folder_of_gpt2_tokens(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    for split, seed in (("train", 0), ("val", 1)):
        np.array([t for text in stories(40, seed) for t in [*tokenizer.encode(text), 50256]], np.uint16).tofile(
            tmp_path / f"{split}.bin"
        )
    train(tmp_path, tmp_path / "run", max_iters=100, eval_interval=0)
    assert run("sample.py", ckpt=tmp_path / "run", start="Old", temperature=0, max_new_tokens=1).out == "Old Tom\n"


def test_a_batch_of_prompts_gives_what_each_gives_alone(trained, tmp_path):
    run("export.py", ckpt=trained, out=tmp_path / "hf")
    pipeline = transformers.pipeline("text-generation", str(tmp_path / "hf"), max_new_tokens=6, do_sample=False)
    prompts = ["The wren", "My sister found a red ball. A"]
    assert pipeline(prompts, batch_size=2) == [pipeline(prompt) for prompt in prompts]


def test_an_export_with_rounded_weights_says_what_that_costs_in_loss(trained, tmp_path):
    said = run("export.py", ckpt=trained, format="gguf", dtype="q8_0", out=tmp_path / "a.gguf").err
    rise, loss = map(float, said.partition("rises by ")[2].splitlines()[0].split(", from "))
    assert 0 < rise < 0.01 * loss
