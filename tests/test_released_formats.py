"""Datasets and runs exactly as each release stored them, with what that release computed from them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import column, run, saved

from parts.checkpoint import load_model

HERE = Path(__file__).parent
CASES = {"format1/run": json.loads((HERE / "format1" / "expected.json").read_text())}
for folder in ("format1_runs", "format2", "format2_runs", "format3"):
    for name, expected in json.loads((HERE / folder / "expected.json").read_text()).items():
        CASES[f"{folder}/{name}"] = expected


@pytest.mark.parametrize("name", CASES)
def test_a_stored_run_gives_its_logits_and_its_next_losses(tmp_path, name):
    expected, stored = CASES[name], HERE / name
    model, tokenizer = load_model(str(stored))
    assert tokenizer.encode(expected["text"]).tolist() == expected["ids"]
    logits = model.logits(torch.tensor([expected["ids"]]))[0, -1, -len(expected["last_logits"]) :]
    torch.testing.assert_close(logits, torch.tensor(expected["last_logits"]), atol=1e-4, rtol=0)

    shutil.copytree(stored.parent / "data", tmp_path / "data")
    out_dir = shutil.copytree(stored, tmp_path / stored.name)
    run("train.py", "--resume", out_dir=stored.name, device="cpu", cwd=tmp_path)
    assert [step for step in column(out_dir, "step") if step] == list(range(1, 16))  # A fine-tune logs step 0 too.
    settings = saved(out_dir)["settings"]
    rows = 15 * settings["batch_size"] * settings["gradient_accumulation_steps"]
    assert column(out_dir, "tokens")[-1] == rows * settings["block_size"]
    tolerance = 1e-3 if settings["dtype"] == "float16" else 1e-4
    assert column(out_dir, "loss")[-5:] == pytest.approx(expected["later_losses"], rel=tolerance)
    if "val_loss" in expected:
        assert column(out_dir, "val_loss")[-1] == pytest.approx(expected["val_loss"], rel=tolerance)


def test_a_stored_speedrun_keeps_its_head_without_being_told(tmp_path):
    shutil.copytree(HERE / "format2", tmp_path, dirs_exist_ok=True)
    lines = (tmp_path / "speedrun" / "config.py").read_text().splitlines()
    (tmp_path / "command.py").write_text("\n".join(line for line in lines if not line.startswith("shortlist")))
    run("train.py", "command.py", out_dir="speedrun", device="cpu", cwd=tmp_path)
    expected = CASES["format2/speedrun"]["later_losses"]
    assert column(tmp_path / "speedrun", "loss")[-5:] == pytest.approx(expected, rel=1e-4)


def test_the_command_that_began_a_stored_run_still_continues_it_with_its_own_warmup(tmp_path):
    shutil.copytree(HERE / "format2_runs", tmp_path, dirs_exist_ok=True)
    command = {"dataset": "tales", "log_interval": 1, "eval_interval": 0, "eval_iters": 2, "batch_size": 4}
    command |= {"max_iters": 15, "block_size": 16, "dtype": "float32", "device": "cpu", "cwd": tmp_path}
    run("train.py", **command, out_dir="shortened", init_from="base")
    run("train.py", **command, out_dir="budget", budget_minutes=1, n_layer=1, n_head=2, n_embd=16, mlp_hidden=16)
    for name in ("shortened", "budget"):
        expected = CASES[f"format2_runs/{name}"]["later_losses"]
        assert column(tmp_path / name, "loss")[-5:] == pytest.approx(expected, rel=1e-4)
    assert load_model(str(tmp_path / "shortened"))[0].config.max_context == 32
