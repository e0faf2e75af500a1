"""--fsdp on real processes with gloo, held to what one plain process computes."""

import json
import os
import pickle
import random
import shutil
import signal
import time

import faults
import pytest
import torch
from helpers import (
    Process,
    assert_close_runs,
    column,
    run,
    saved,
    start_ranks,
    start_training,
    train,
    wait_until,
)

from extras import fsdp
from extras.fsdp import checksum
from model import Transformer
from parts.checkpoint import open_checkpoint


def weights(out_dir):
    return open_checkpoint(str(out_dir / "latest.pt"))["model"]


@pytest.fixture(scope="module")
def plain(dataset, tmp_path_factory):
    train(dataset, out_dir := tmp_path_factory.mktemp("plain"))
    return out_dir


@pytest.fixture(scope="module")
def sharded(dataset, tmp_path_factory):
    train(dataset, out_dir := tmp_path_factory.mktemp("sharded"), ranks=2, fsdp=True, snapshot_interval=4)
    return out_dir


def test_a_sharded_run_equals_a_plain_one_and_opens_in_one_process(plain, sharded, tmp_path):
    assert_close_runs(plain, sharded)
    torch.testing.assert_close(weights(sharded), weights(plain), atol=1e-4, rtol=0)
    assert not saved(sharded)["model"] and len(os.listdir(sharded / "shards")) == 3
    assert run("sample.py", ckpt=sharded, max_new_tokens=9).out == run("sample.py", ckpt=plain, max_new_tokens=9).out
    loss = json.loads(run("evaluate.py", "--json", ckpt=sharded).out)["loss"]
    assert loss == pytest.approx(json.loads(run("evaluate.py", "--json", ckpt=plain).out)["loss"], rel=1e-4)
    run("export.py", ckpt=sharded, format="llama2c", out=tmp_path / "model.bin")


def test_model_py_alone_says_how_to_open_it(sharded):
    with pytest.raises(ValueError, match="is sharded.*load_model"):
        Transformer.load(sharded / "latest.pt")


def test_a_reader_whose_shards_are_removed_by_a_later_save_reads_that_save(sharded, tmp_path, monkeypatch):
    out_dir = shutil.copytree(sharded, tmp_path / "run")
    os.replace(out_dir / "snapshot_00000004.pt", out_dir / "best.pt")
    old_shards, tensors_in = out_dir / saved(out_dir, "best.pt")["shards"], fsdp._tensors_in

    def as_the_run_saves(folder):
        readers = tensors_in(folder)
        if old_shards.exists():
            os.replace(out_dir / "snapshot_00000008.pt", out_dir / "best.pt")
            shutil.rmtree(old_shards)
        return readers

    monkeypatch.setattr(fsdp, "_tensors_in", as_the_run_saves)
    assert open_checkpoint(str(out_dir / "best.pt"))["step"] == 8


def test_all_blocks_share_their_compiled_graphs(domains, tmp_path):
    count = faults.at_start(tmp_path, faults.count_compilations, tmp_path / "count")
    rows = {"batch_size": 2, "gradient_accumulation_steps": 3, "eval_iters": 5, "eval_interval": 2, "max_iters": 4}
    train(domains, tmp_path / "run", count, ranks=2, fsdp=True, compile=True, n_layer=3, variants="domain", **rows)
    train(domains, tmp_path / "plain", n_layer=3, variants="domain", **rows)
    assert_close_runs(tmp_path / "plain", tmp_path / "run")
    assert column(tmp_path / "run", "domain") == pytest.approx(column(tmp_path / "plain", "domain"), rel=1e-4)
    shallow = faults.at_start(tmp_path, faults.count_compilations, tmp_path / "shallow")
    train(domains, tmp_path / "one", shallow, ranks=2, fsdp=True, compile=True, n_layer=1, variants="domain", **rows)
    assert (tmp_path / "count").read_text() == (tmp_path / "shallow").read_text() != ""


UNEVEN = {"batch_size": 1, "gradient_accumulation_steps": 5, "max_iters": 4}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (3, {"optimizer": "muon", "tie_embeddings": False, "variants": "moe,mtp", "activation_checkpointing": True}),
        pytest.param(
            4,
            {"fsdp_group": 2, "optimizer": "muon", "variants": "classic,domain,hrm,jepa,latent,oscillators"},
            marks=pytest.mark.slow,
        ),
        pytest.param(2, {"dtype": "float16"}, marks=pytest.mark.slow),
    ],
    ids=["muon and moe", "two groups", "fp16"],
)
def test_uneven_passes_with_other_optimizers_and_variants(domains, tmp_path, ranks, settings):
    train(domains, tmp_path / "plain", **UNEVEN | settings | {"compile": False})
    train(domains, tmp_path / "sharded", **UNEVEN | settings, ranks=ranks, fsdp=True, stop_after=2)
    train(domains, tmp_path / "sharded", "--resume", **UNEVEN | settings, ranks=ranks)
    assert "shards" in saved(tmp_path / "sharded")
    assert_close_runs(tmp_path / "plain", tmp_path / "sharded")


def test_a_run_moves_between_sharded_and_plain_and_between_process_counts(dataset, plain, tmp_path):
    for ranks, is_sharded, stop in ((1, False, 2), (2, True, 5), (3, True, 7), (2, False, 9), (1, False, 0)):
        train(dataset, tmp_path, ranks=ranks, fsdp=is_sharded, stop_after=stop)
    assert_close_runs(plain, tmp_path)
    assert not os.listdir(tmp_path / "shards")


def test_going_back_branching_and_overwriting_take_the_shards_along(dataset, plain, sharded, tmp_path):
    out_dir = shutil.copytree(sharded, tmp_path / "run")
    run("train.py", resume_from=out_dir / "snapshot_00000008.pt", out_dir=tmp_path / "branch", stop_after=9)
    run("train.py", resume_from=out_dir / "snapshot_00000004.pt", stop_after=5)
    train(dataset, out_dir, "--overwrite", ranks=2, fsdp=True, max_iters=1)
    assert len(os.listdir(out_dir / "shards")) == 1 and weights(out_dir)
    torch.testing.assert_close(weights(out_dir / "set_aside" / "1"), weights(sharded))
    run("train.py", resume_from=tmp_path / "branch" / "best.pt")
    assert_close_runs(plain, tmp_path / "branch")


def test_a_damaged_shard_falls_back_and_a_hostile_one_runs_no_code(dataset, sharded, tmp_path):
    out_dir = shutil.copytree(sharded, tmp_path / "run")
    with open(out_dir / saved(out_dir)["shards"] / "__1_0.distcp", "r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    assert "snapshot_00000008.pt, from step 8" in train(dataset, out_dir, dry_run=True).err

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    stored = saved(out_dir, "snapshot_00000004.pt")
    (metadata := out_dir / stored["shards"] / ".metadata").write_bytes(pickle.dumps(Trap()))
    torch.save(stored | {"checksums": {".metadata": checksum(metadata)}}, out_dir / "hostile.pt")
    Process("sample.py", ckpt=out_dir / "hostile.pt").is_refused("mkdir")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.slow
def test_a_full_disk_and_kills_lose_nothing(dataset, plain, tmp_path):
    out_dir, settings = tmp_path / "run", {"fsdp": True, "save_interval": 1}
    train(dataset, out_dir, ranks=2, **settings, stop_after=2)
    full_disk = faults.at_start(tmp_path, faults.fill_the_disk)
    for process in start_ranks(2, dataset, out_dir, full_disk, **settings):
        process.is_refused("File too large", "intact")
    for seed in range(2):
        known, processes = set(os.listdir(out_dir / "shards")), start_ranks(2, dataset, out_dir, **settings)
        wait_until(lambda: set(os.listdir(out_dir / "shards")) - known)  # noqa: B023
        time.sleep(random.Random(seed).random() * 0.05)
        for process in processes:
            process.send(signal.SIGKILL).wait()
    train(dataset, out_dir, ranks=2, **settings)
    assert_close_runs(plain, out_dir)
    assert column(out_dir, "step") == list(range(1, 13)) and len(os.listdir(out_dir / "shards")) == 1


def test_what_does_not_shard_is_refused_by_name(dataset, tmp_path):
    for settings in ({"optimizer": "sgd"}, {"sample_tokens": 5}, {"fsdp_group": 3}):
        ((key, value),) = settings.items()
        for process in start_ranks(2, dataset, tmp_path, fsdp=True, **settings):
            process.is_refused(value if key == "optimizer" else key)


def test_an_absurd_size_is_refused_from_its_shapes(dataset, tmp_path):
    shape = {"n_layer": 100_000, "n_embd": 1024, "n_head": 8, "mlp_hidden": 1024}
    parameters = 100_000 * (7 * 1024**2 + 2 * 1024) + 331 * 1024
    start_training(dataset, tmp_path, **shape).is_refused(f"{parameters:,} parameters", "--fsdp")
    assert "on each of 64" in start_training(dataset, tmp_path, "--dry_run", **shape).is_refused("GB").out
