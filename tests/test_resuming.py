import json
import os
import shutil

import faults
import pytest
import torch
from helpers import Process, assert_close_runs, assert_same_run, column, run, saved, snapshot, start_training, train


@pytest.fixture
def half_done(dataset, tmp_path):
    train(dataset, tmp_path / "run", stop_after=6)
    return tmp_path / "run"


@pytest.mark.parametrize("settings", [{"optimizer": "muon"}, {"dtype": "float16"}, {"ranks": 2}], ids=str)
def test_resuming_twice_changes_no_bit(dataset, tmp_path, settings):
    settings |= {"dropout": 0.2}
    train(dataset, tmp_path / "whole", **settings)
    for stop in (3, 8, 0):
        process = train(dataset, tmp_path / "parts", **settings, stop_after=stop)
    assert "from step 8" in process.err
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert column(tmp_path / "parts", "seconds") == sorted(column(tmp_path / "parts", "seconds"))


def test_other_process_counts_and_micro_batches(dataset, tmp_path):
    train(dataset, tmp_path / "whole")
    train(dataset, tmp_path / "parts", ranks=2, stop_after=3)
    train(dataset, tmp_path / "parts", ranks=3, stop_after=7, batch_size=1, gradient_accumulation_steps=6)
    train(dataset, tmp_path / "parts", batch_size=3, gradient_accumulation_steps=2)
    assert_close_runs(tmp_path / "whole", tmp_path / "parts")


def test_a_finished_run_changes_no_file(dataset, half_done):
    run("train.py", init_from="resume", out_dir=half_done)
    before = snapshot(half_done)
    assert saved(half_done)["step"] == 12 and "is finished" in train(dataset, half_done).err
    assert snapshot(half_done) == before


def test_changed_settings_need_resume_and_are_listed(dataset, half_done):
    before = snapshot(half_done)
    start_training(dataset, half_done, learning_rate=0.5, max_iters=20).is_refused(
        "learning_rate", "max_iters", "--resume"
    )
    assert snapshot(half_done) == before
    process = run("train.py", "--resume", out_dir=half_done, learning_rate=1e-4, beta2=0.5, stop_after=8)
    assert "learning_rate (0.01 -> 0.0001)" in process.err and "min_lr" in process.err
    assert max(column(half_done, "lr")[6:]) < 1e-4
    run("train.py", "--resume", out_dir=half_done, max_iters=20)
    settings = saved(half_done)["settings"]
    assert (settings["beta2"], settings["n_embd"], settings["lr_decay_iters"]) == (0.5, 32, 20)


def test_an_extended_run_never_trains_at_a_rate_of_zero(dataset, tmp_path):
    train(dataset, tmp_path, min_lr=0, lr_decay_iters=12, schedule="wsd")
    Process("train.py", "--resume", out_dir=tmp_path, max_iters=16, lr_decay_iters=12).is_refused("rate of 0")
    run("train.py", "--resume", out_dir=tmp_path, max_iters=16)
    assert len(column(tmp_path, "lr")) == 16 and min(column(tmp_path, "lr")) > 0


def test_a_lower_rate_lowers_every_rate(dataset, tmp_path):
    train(dataset, tmp_path, optimizer="muon", muon_lr=0.02, min_lr=0.005, schedule="wsd", stop_after=3)
    before = saved(tmp_path)["optimizer"]["param_groups"]
    run("train.py", "--resume", out_dir=tmp_path, learning_rate=0.001, beta2=0.5, stop_after=4)
    after = saved(tmp_path)["optimizer"]["param_groups"]
    assert [group["lr"] for group in after] == pytest.approx([group["lr"] / 10 for group in before])
    assert after[0]["muon"] and after[-1]["betas"] == (0.9, 0.5)
    assert saved(tmp_path)["settings"]["min_lr"] == pytest.approx(0.0005)


def test_a_kill_between_a_saves_names_is_made_good(dataset, tmp_path):
    kill = faults.at_start(tmp_path, faults.die_at_a_rename, 1, "snapshot")
    assert start_training(dataset, tmp_path / "run", kill, snapshot_interval=12).wait().code == -9
    train(dataset, tmp_path / "run", snapshot_interval=12)
    assert saved(tmp_path / "run")["step"] == saved(tmp_path / "run", "snapshot_00000012.pt")["step"] == 12
    assert (tmp_path / "run" / "finished").exists()


def test_shape_tokenizer_and_data_cannot_change(half_done, char_dataset, domains):
    for settings, word in [
        ({"n_embd": 64}, "n_embd (32 -> 64)"),
        ({"rope_theta": 5}, "rope_theta"),
        ({"dataset": char_dataset}, "the tokenizer"),
        ({"dataset": f"{domains}:code"}, "the data"),
        ({"variants": "hrm"}, "variants"),
    ]:
        Process("train.py", "--resume", out_dir=half_done, **settings).is_refused(word)


def test_a_moved_dataset_and_a_moved_run_are_accepted(dataset, half_done, tmp_path):
    train(dataset, tmp_path / "whole")
    train(shutil.copytree(dataset, tmp_path / "elsewhere"), half_done.rename(tmp_path / "moved"))
    assert_same_run(tmp_path / "whole", tmp_path / "moved")


def test_resume_without_a_checkpoint_is_an_error(dataset, tmp_path):
    start_training(dataset, tmp_path / "nothing", "--resume").is_refused("no checkpoint")
    assert not (tmp_path / "nothing").exists()


@pytest.mark.parametrize("name", ["config.py", "metrics.jsonl"])
def test_another_programs_files_are_not_replaced(dataset, tmp_path, name):
    (tmp_path / name).write_text("seed = 1")
    start_training(dataset, tmp_path).is_refused(name)


def test_recent_saves_and_snapshots(dataset, tmp_path):
    train(dataset, tmp_path, save_interval=1, keep_last=2, snapshot_interval=5)
    steps = {path.name: saved(tmp_path, path.name)["step"] for path in tmp_path.glob("*_*.pt")}
    kept = [("recent", 11), ("recent", 12), ("snapshot", 5), ("snapshot", 10)]
    assert steps == {f"{kind}_{step:08d}.pt": step for kind, step in kept}


@pytest.mark.parametrize("damage", ["cut", "flipped", "foreign"])
def test_a_damaged_checkpoint_falls_back_or_is_named(dataset, half_done, tmp_path, damage):
    def spoil(path):
        data = bytearray(path.read_bytes())
        data[len(data) // 2 : len(data) // 2 + 200] = b"\x01" * 200
        torch.save({"model": {}}, path) if damage == "foreign" else path.write_bytes(
            data[: 999 if damage == "cut" else None]
        )

    spoil(half_done / "latest.pt")
    Process("sample.py", ckpt=half_done / "latest.pt").is_refused("latest.pt", "damaged")
    assert "best.pt, from step 4" in train(dataset, half_done).err
    train(dataset, tmp_path / "whole")
    assert_same_run(tmp_path / "whole", half_done)
    for name in ("latest.pt", "best.pt"):
        spoil(half_done / name)
    start_training(dataset, half_done).is_refused("damaged", "--overwrite")


def test_opening_a_checkpoint_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"format": 1, "step": 0, "model": Trap()}, tmp_path / "latest.pt")
    Process("sample.py", ckpt=tmp_path).is_refused("not a wrenlm checkpoint")
    assert not (tmp_path / "sprung").exists()


def test_newer_formats_are_refused(dataset, half_done, tmp_path):
    torch.save(saved(half_done) | {"format": 99}, half_done / "latest.pt")
    start_training(dataset, half_done).is_refused("format 99", "Update")
    meta = shutil.copytree(dataset, tmp_path / "data") / "meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"format": 99}))
    start_training(meta.parent, tmp_path / "new").is_refused("format 99", "Update")
