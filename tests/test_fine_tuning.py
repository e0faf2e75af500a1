"""--init_from: a recipe that suits the base and the text, and never a model worse than the base."""

import re
import shutil

import pytest
import torch
from helpers import Process, column, run, saved, snapshot, stories, train, write_text

from parts.checkpoint import load_model


@pytest.fixture(scope="module")
def small(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    text = write_text(folder / "a.txt", [tale.replace("The end", "So it goes") for tale in stories(40, 9)])
    run("prepare.py", input=text, out_dir=folder / "data", tokenizer=dataset, val_fraction=0.2)
    return folder / "data"


def test_fine_tuning_starts_afresh_from_the_weights(dataset, char_dataset, trained, tmp_path):
    before, common = snapshot(trained), {"dataset": dataset, "init_from": trained, "max_iters": 6, "log_interval": 1}
    source = shutil.copytree(trained, tmp_path / "source")
    run("train.py", **common | {"init_from": source}, out_dir=tmp_path / "a", block_size=16, stop_after=3)
    shutil.rmtree(source)
    assert "from step 3" in run("train.py", **common | {"init_from": source}, out_dir=tmp_path / "a", block_size=16).err
    assert (
        column(tmp_path / "a", "step") == list(range(7)) and saved(tmp_path / "a")["optimizer"]["state"][0]["step"] == 6
    )
    assert column(tmp_path / "a", "loss")[0] < column(trained, "loss")[0] / 2
    Process("train.py", **common, out_dir=tmp_path / "b", n_layer=3).is_refused("n_layer (2 -> 3)")
    Process("train.py", **common | {"dataset": char_dataset}, out_dir=tmp_path / "b").is_refused(
        f"--tokenizer={trained}"
    )
    Process("train.py", "--overwrite", **common, out_dir=trained).is_refused("another --out_dir")
    assert snapshot(trained) == before


def test_with_no_other_flag_the_length_follows_the_text_and_the_base_is_beaten(small, trained, tmp_path):
    process = run("train.py", init_from=trained, dataset=small, out_dir=tmp_path)
    last, losses = saved(tmp_path), column(tmp_path, "val_loss")
    assert float(re.search(r"([\d.]+) epochs", process.err)[1]) == pytest.approx(3, abs=0.2)
    assert last["settings"]["warmup_iters"] < last["step"] < 100
    assert column(tmp_path, "step")[0] == 0 and len(losses) > 3
    assert saved(tmp_path, "best.pt")["progress"]["best_loss"] == min(losses) < losses[0]


def test_if_nothing_beats_the_base_the_best_is_the_base(small, trained, tmp_path):
    process = run("train.py", init_from=trained, dataset=small, out_dir=tmp_path, learning_rate=3)
    assert "nothing beat the base" in process.out and saved(tmp_path, "best.pt")["step"] == 0
    torch.testing.assert_close(load_model(str(tmp_path))[0].state_dict(), saved(trained, "best.pt")["model"])


def test_a_base_that_was_trained_further_is_noticed(small, trained, tmp_path):
    command = {"init_from": shutil.copytree(trained, tmp_path / "base"), "dataset": small, "out_dir": tmp_path / "run"}
    run("train.py", **command, max_iters=2)
    assert "is finished" in run("train.py", **command, max_iters=2).err
    shutil.copy(tmp_path / "run" / "latest.pt", tmp_path / "base" / "best.pt")
    Process("train.py", **command, max_iters=2).is_refused("base", "has changed", "--overwrite")
    assert "is finished" in run("train.py", "--resume", **command).err


@pytest.mark.parametrize("variants", ["", "classic"])
def test_short_rows_leave_the_model_its_bases_context(dataset, small, tmp_path, variants):
    train(
        dataset,
        tmp_path / "base",
        block_size=2048,
        batch_size=1,
        n_layer=1,
        max_iters=0,
        eval_iters=1,
        variants=variants,
    )
    run("train.py", init_from=tmp_path / "base", dataset=small, out_dir=tmp_path / "run", max_iters=1)
    model = load_model(str(tmp_path / "run" / "latest.pt"))[0]
    assert model.config.block_size <= 512 and model.logits(torch.ones(1, 2048).long()).size(1) == 2048
    too_long = Process(
        "train.py", init_from=tmp_path / "base", dataset=dataset, out_dir=tmp_path / "b", block_size=4096
    )
    too_long.is_refused("context of 2048")


def test_scoring_the_base_does_not_yet_delete_an_old_run(dataset, small, trained, tmp_path):
    train(dataset, tmp_path, max_iters=1)
    before = (tmp_path / "latest.pt").read_bytes()
    doomed = {"learning_rate": 1e30, "max_skipped": 1, "eval_interval": 0}
    Process("train.py", "--overwrite", init_from=trained, dataset=small, out_dir=tmp_path, **doomed).is_refused(
        "diverged"
    )
    assert (tmp_path / "set_aside" / "1" / "latest.pt").read_bytes() == before
