"""The core stands alone, and each extra can be deleted by itself."""

import ast
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
from helpers import ROOT, TINY, Process, column, flags, fork_with, run, stories, train, write_jsonl

CORE_SCRIPTS = ("prepare", "train", "sample")


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_names(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def trees():
    patterns = ("*.py", "parts/**/*.py", "extras/**/*.py", "variants/*.py")
    return {module_name(path): ast.parse(path.read_text()) for pattern in patterns for path in ROOT.glob(pattern)}


def test_imports_run_one_way(trees):
    at_the_top = {name: set(imported_names(tree.body)) & trees.keys() for name, tree in trees.items()}
    anywhere = {name: set(imported_names(ast.walk(tree))) & trees.keys() for name, tree in trees.items()}
    TopologicalSorter(at_the_top).prepare()  # This raises an error that names any cycle.
    assert not anywhere["model"]
    scripts = {path.stem for path in ROOT.glob("*.py") if "run_script(" in path.read_text()}
    for name in trees:
        assert not anywhere[name] & scripts, name
        if name in CORE_SCRIPTS or name.startswith("parts"):
            assert not any(module.startswith("extras") for module in at_the_top[name]), name


def test_a_plain_run_imports_no_extra(corpus, tmp_path):
    for script, settings in (
        ("prepare.py", {"input": corpus, "out_dir": tmp_path / "data"}),
        ("train.py", TINY | {"dataset": tmp_path / "data", "out_dir": tmp_path / "run"}),
    ):
        command = [sys.executable, "-X", "importtime", ROOT / script, *flags(settings)]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " parts.errors" in imports and " extras" not in imports and " variants." not in imports


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    """A copy with nothing but the core."""
    fork = fork_with(tmp_path_factory.mktemp("core"), [])
    shutil.rmtree(fork / "extras")
    shutil.copytree(ROOT / "config", fork / "config")
    for path in [*fork.glob("variants/[!_]*.py"), *(fork / f"{name}.py" for name in ("evaluate", "export", "plot"))]:
        path.unlink(missing_ok=True)
    return fork


def test_the_core_alone_prepares_trains_resumes_fine_tunes_and_samples(core, corpus, tmp_path):
    records = [{"id": number, "text": text} for number, text in enumerate(stories(100, 1))]
    lines = write_jsonl(tmp_path / "hub" / "train.jsonl", records)
    run("prepare.py", root=core, input=corpus, out_dir=tmp_path / "text")
    for name, source in (("lines", lines), ("hf", f"hf:{lines.parent}")):
        run("prepare.py", root=core, input=source, out_dir=tmp_path / name, tokenizer=tmp_path / "text")
    assert (tmp_path / "lines" / "train_00000.bin").read_bytes() == (tmp_path / "hf" / "train_00000.bin").read_bytes()

    two_ranks = {"root": core, "ranks": 2, "gradient_accumulation_steps": 2}
    train(tmp_path / "text", tmp_path / "run", "config/42M.py", **two_ranks, stop_after=5)
    assert "from step 5" in train(tmp_path / "text", tmp_path / "run", "config/42M.py", **two_ranks).err
    run("train.py", root=core, init_from=tmp_path / "run", dataset=tmp_path / "hf", out_dir=tmp_path / "tuned")
    losses = column(tmp_path / "tuned", "val_loss")
    assert losses[-1] < losses[0]
    assert run("sample.py", root=core, ckpt=tmp_path / "tuned", start="The wren").out.startswith("The wren")
    Process("sample.py", root=core, ckpt=tmp_path / "mistyped").is_refused("no checkpoint")


ASKS_FOR = {
    "budget": ("train.py", {"budget_flops": 1e9}),
    "head_start": ("train.py", {"head_start": True}),
    "muon": ("train.py", {"optimizer": "muon"}),
    "sampled_softmax": ("train.py", {"sampled_softmax": 64}),
    "trackers": ("train.py", {"tensorboard_log": True}),
    "streams": ("train.py", {"dataset": "hf:owner/name"}),
    "nanogpt": ("train.py", {"decay_lr": False}),
    "fsdp": ("sample.py", {"ckpt": ROOT / "tests" / "format3" / "sharded"}),
    "huggingface": ("sample.py", {"ckpt": "hf:owner/name"}),
    "fast_decoding": ("sample.py", {"int8": True}),
    "chat": ("sample.py", {"chat": True, "start": "Hi"}),
    "lengthmax": ("prepare.py", {"tokenizer": "lengthmax"}),
    "records": ("prepare.py", {"format": "csv"}),
}


@pytest.mark.parametrize("extra", ASKS_FOR)
def test_a_setting_that_needs_a_missing_extra_names_it(core, corpus, dataset, trained, extra, tmp_path):
    script, settings = ASKS_FOR[extra]
    usual = {
        "train.py": {"dataset": dataset, "out_dir": tmp_path},
        "sample.py": {"ckpt": trained},
        "prepare.py": {"input": corpus},
    }
    Process(script, root=core, **usual[script] | settings).is_refused(f"extras/{extra}", "missing")


@pytest.mark.slow
@pytest.mark.parametrize("extra", sorted(path.name for path in ROOT.glob("extras/[!_]*")))
def test_without_one_extra_what_does_not_need_it_works(dataset, tmp_path, extra):
    fork = fork_with(tmp_path, [])
    path = fork / "extras" / extra
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    length = {"max_iters": 2} if extra == "budget" else {"budget_minutes": 0.5, "n_embd": 32, "stop_after": 2}
    run("train.py", root=fork, dataset=dataset, out_dir=tmp_path / "run", device="cpu", **length)
    run("sample.py", root=fork, ckpt=tmp_path / "run", max_new_tokens=2)
    run("evaluate.py", root=fork, ckpt=tmp_path / "run")
    if extra not in ("export", "huggingface"):
        run("export.py", root=fork, ckpt=tmp_path / "run", format="llama2c", out=tmp_path / "model.bin")
