"""Forks and variants, exported with their code and opened by transformers."""

import json

import pytest
import torch
import transformers
from helpers import ROOT, Process, fork_with, randomised, run, train

import export
from extras.export import with_code
from model import IGNORE
from parts.assembly import all_variants, build_model, import_variants
from parts.checkpoint import existing_tokenizer, load_model
from parts.errors import UserError

IN_THE_LOGITS = [name for name in all_variants() if not getattr(import_variants(name)[0], "TRAINING_ONLY", False)]
SHAPE = {"vocab_size": 330, "n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 24, "n_source": 2, "ngram_rows": 64}


def opened(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


@pytest.fixture(autouse=True)
def copy_code_to_a_folder_of_the_tests(shared, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(shared / "modules"))


@pytest.mark.parametrize("variants", ["", *sorted(set(IN_THE_LOGITS) - {"lora"}), "moe,speedrun,ssm"])
@torch.no_grad()
def test_logits_labels_padding_and_generation_are_ours(dataset, tmp_path, variants):
    ours = randomised(build_model(SHAPE | {"variants": variants, "tie_embeddings": variants != "hrm"}))
    folder = tmp_path / "export"
    with_code.write(ours, variants.split(",") if variants else [], existing_tokenizer(str(dataset)), "f32", folder)
    theirs, tokens = opened(folder, dtype=torch.bfloat16 if variants == "ssm" else "auto"), torch.randint(330, (3, 20))
    output = theirs(tokens, labels=tokens)
    torch.testing.assert_close(output.logits, ours(tokens))
    torch.testing.assert_close(output.loss, ours(tokens[:, :-1], tokens[:, 1:]).loss)

    mask = torch.ones_like(tokens)
    mask[0, :7] = mask[1, 15:] = 0
    output, losses = theirs(tokens, mask, labels=tokens.masked_fill(mask == 0, IGNORE)), []
    for row, real, logits in zip(tokens, mask.bool(), output.logits, strict=True):
        torch.testing.assert_close(logits[real], ours(row[real][None])[0], atol=1e-4, rtol=0)
        losses.append(ours(row[real][None, :-1], row[real][None, 1:], reduction="none").loss[0])
    torch.testing.assert_close(output.loss, torch.cat(losses).mean())

    mask[1] = 1
    options = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    for use_cache in (True, False):  # the longer rows outgrow the context
        written = theirs.generate(tokens, use_cache=use_cache, **options)
        for row, real, continued in zip(tokens, mask.bool(), written, strict=True):
            assert continued[-8:].tolist() == ours.generate(row[real][None], 8, temperature=0)[0, -8:].tolist()
    if not variants:
        beams = [theirs.generate(tokens, num_beams=2, use_cache=each, **options) for each in (True, False)]
        assert torch.equal(*beams)
        theirs.save_pretrained(tmp_path / "again")
        torch.testing.assert_close(opened(tmp_path / "again")(tokens).logits, ours(tokens))


def edited_fork(folder, first_line):
    imports = ("import torch.nn.functional as F\n", f"import torch.nn.functional as F\n{first_line}\n")
    fork = fork_with(folder, [imports, ("F.silu(gate)", "mine.squared(gate)")])
    (fork / "parts" / "mine.py").write_text("def squared(x):\n    return x.relu() ** 2\n")
    return fork


@pytest.mark.slow
def test_an_edited_model_travels_with_only_what_it_needs(dataset, tmp_path):
    fork, out = edited_fork(tmp_path, "from parts import mine"), tmp_path / "my model-1.0"
    train(dataset, tmp_path / "run", root=fork, variants="ssm,jepa", max_iters=4)
    run("export.py", root=fork, ckpt=tmp_path / "run", out=out, with_code=True)
    code = {"modeling_wrenlm.py", "model.py", "variants_ssm.py", "parts_recurrence.py", "parts_mine.py"}
    assert {file.name for file in out.glob("*.py")} == code and "carries code" in (out / "README.md").read_text()
    for file in out.iterdir():
        assert not any(str(local).encode() in file.read_bytes() for local in (ROOT, tmp_path, dataset))
    ours = run("sample.py", root=fork, ckpt=tmp_path / "run", start="A fox", temperature=0, max_new_tokens=6).out
    tokenizer = transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=True)
    ids = opened(out).generate(**tokenizer("A fox", return_tensors="pt"), max_new_tokens=6, do_sample=False)[0]
    assert tokenizer.decode(ids, skip_special_tokens=True) + "\n" == ours

    (out / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="never runs"):
        load_model(str(out))
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_an_export_that_needs_the_repo_is_not_kept(dataset, tmp_path):
    fork = edited_fork(tmp_path, "mine = __import__('parts.mine').mine")
    train(dataset, tmp_path / "run", root=fork, max_iters=1)
    where = {"root": fork, "cwd": fork, "env": {"PYTHONPATH": str(fork)}}
    Process("export.py", ckpt=tmp_path / "run", out=tmp_path / "out", with_code=True, **where).is_refused(
        "outside this repo"
    )
    assert not (tmp_path / "out").exists()


def test_a_repos_own_model_py_is_not_replaced(tmp_path):
    (tmp_path / "staging" / "repo").mkdir(parents=True)
    (tmp_path / "staging" / "repo" / "model.py").write_text("exported")
    (repo := tmp_path / "repo").mkdir()
    for name in ("model.py", "train.py"):
        (repo / name).write_text("mine")
    with pytest.raises(UserError, match="model.py"):
        export._move_in(tmp_path / "staging", repo, overwrite=True)
    assert (repo / "model.py").read_text() == "mine"


@pytest.mark.slow
def test_lora_is_merged_and_f16_is_stored(trained, dataset, tmp_path):
    run("train.py", init_from=trained, dataset=dataset, out_dir=tmp_path / "run", variants="lora", max_iters=3)
    run("export.py", ckpt=tmp_path / "run" / "latest.pt", out=tmp_path / "out", with_code=True, dtype="f16")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["variants"] == []
    tokens, ours = torch.randint(330, (1, 32)), load_model(str(tmp_path / "run" / "latest.pt"))[0]
    torch.testing.assert_close(opened(tmp_path / "out")(tokens).logits, ours(tokens), atol=0.03, rtol=0)
