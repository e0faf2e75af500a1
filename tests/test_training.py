import inspect
import json
import math
import os
import pty
import re
import subprocess
import sys

import faults
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    TINY,
    assert_close_runs,
    assert_same_run,
    column,
    flags,
    metrics,
    open_data,
    run,
    saved,
    snapshot,
    start_training,
    stories,
    train,
    write_text,
)

from parts.assembly import build_model
from parts.checkpoint import load_model
from train import Settings


@pytest.fixture(scope="module")
def reference(dataset, tmp_path_factory):
    out_dir = tmp_path_factory.mktemp("reference")
    train(dataset, out_dir)
    return out_dir


def test_the_loop_equals_a_textbook_loop(dataset, reference):
    cfg = Settings(**saved(reference)["settings"])
    data = open_data(**saved(reference)["settings"])
    torch.manual_seed(cfg.seed)
    model = build_model(vars(cfg))
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, line in enumerate(metrics(reference)):
        (batch,) = data.read_step(step)
        optimizer.zero_grad()
        loss = F.cross_entropy(model.logits(batch.tokens).flatten(0, 1), batch.targets.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert (line["step"], line["tokens"]) == (step + 1, (step + 1) * 6 * 16) and "mfu" not in line
    assert step == 11
    torch.testing.assert_close(saved(reference)["model"], model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 2), (2, 6), (4, 1)])
def test_processes_and_accumulation_change_nothing(dataset, reference, tmp_path, ranks, batch_size):
    passes = 6 // batch_size
    train(
        dataset, tmp_path, ranks=ranks, batch_size=batch_size, gradient_accumulation_steps=passes, eval_iters=2 * passes
    )
    assert_close_runs(tmp_path, reference)


def test_evaluating_and_sampling_leave_the_weights_alone(dataset, tmp_path):
    train(dataset, tmp_path / "a", dropout=0.1, eval_interval=0)
    process = train(dataset, tmp_path / "b", dropout=0.1, eval_interval=1, sample_tokens=8)
    torch.testing.assert_close(saved(tmp_path / "a")["model"], saved(tmp_path / "b")["model"], rtol=0, atol=0)
    assert process.out.count("sample: ") == 12


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_full(dataset, reference, tmp_path, dtype):
    assert f"on cpu in {dtype}" in train(dataset, tmp_path, dtype=dtype).err
    assert column(tmp_path, "loss") == pytest.approx(column(reference, "loss"), rel=0.01)
    assert column(tmp_path, "loss") != column(reference, "loss")


def test_fp16_overflow_costs_no_step(dataset, tmp_path):
    train(dataset, tmp_path / "run", faults.during(tmp_path, None, faults.scale, 1e4), dtype="float16", max_skipped=1)
    assert saved(tmp_path / "run")["scaler"]["scale"] < 2**12 and column(tmp_path / "run", "skipped") == [0] * 12


@pytest.mark.slow
def test_without_a_compiler_auto_goes_on_and_true_fails(dataset, reference, tmp_path):
    (tmp_path / "long.py").write_text("from parts import devices\ndevices._CPU_FLOPS_WORTH_COMPILING = 0")
    command = [sys.executable, ROOT / "train.py", tmp_path / "long.py", *flags(TINY | {"dataset": dataset})]
    env = os.environ | {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    auto, insisting = (
        subprocess.run(
            [*command, f"--out_dir={tmp_path / name}", f"--compile={name}"], env=env, capture_output=True, text=True
        )
        for name in ("auto", "true")
    )
    assert auto.stderr.count("continuing without it") == 1
    assert_same_run(tmp_path / "auto", reference)
    assert insisting.returncode == 1 and "--compile=False" in insisting.stderr and "Traceback" not in insisting.stderr


def test_patience_stops_the_run_and_the_best_is_kept(dataset, tmp_path):
    arguments = dataset, tmp_path / "run"
    settings = {"eval_interval": 2, "patience": 3, "max_iters": 99, "beta1": 0}
    train(*arguments, faults.during(tmp_path, range(6, 9), faults.scale, -1), **settings, stop_after=9)
    assert "out of patience" in train(*arguments, faults.during(tmp_path, None, faults.scale, -1), **settings).out
    losses = column(tmp_path / "run", "val_loss")
    assert np.argmin(losses) == len(losses) - 4
    assert saved(tmp_path / "run", "best.pt")["step"] == saved(tmp_path / "run")["step"] - 6
    assert "is finished" in train(*arguments, **settings).err


def test_config_py_repeats_the_run_and_keeps_text_as_text(dataset, tmp_path):
    name = "x'\"\nimport os; os._exit(7) #\\"
    train(dataset, tmp_path / "a", wandb_run_name=name, epochs=0.05, variants="")
    run("train.py", tmp_path / "a" / "config.py", out_dir=tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert saved(tmp_path / "b")["settings"]["wandb_run_name"] == name


def test_evaluate_scores_every_token_once(trained, tmp_path):
    documents = stories(7, seed=5)
    model, tokenizer = load_model(str(trained))
    ids = torch.tensor([1] + [token for text in documents for token in [*tokenizer.model.encode(text), 1]])
    with torch.no_grad():
        logits = torch.cat([model.logits(window[None])[0] for window in ids[:-1].split(32)])
    loss, size = F.cross_entropy(logits, ids[1:]).item(), len("".join(documents).encode())
    expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": len(ids) - 1, "bytes": size}
    expected["accuracy"] = (logits.argmax(-1) == ids[1:]).float().mean().item()
    expected["bits_per_byte"] = loss * (len(ids) - 1) / math.log(2) / size
    result = run("evaluate.py", "--json", ckpt=trained, input=write_text(tmp_path / "t.txt", documents), batch_size=3)
    assert {key: json.loads(result.out)[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["dataset", "char_dataset"])
def test_training_and_evaluate_agree_on_the_validation_split(request, tmp_path, name):
    train(request.getfixturevalue(name), tmp_path, eval_iters=0, ranks=2)
    result = json.loads(run("evaluate.py", "--json", ckpt=tmp_path / "latest.pt").out)
    for key in ("loss", "accuracy", "bits_per_byte"):
        assert metrics(tmp_path)[-1][f"val_{key}"] == pytest.approx(result[key], rel=1e-5)


def test_dry_run_reports_and_writes_nothing(dataset, reference, tmp_path):
    report = train(dataset, tmp_path / "new", dry_run=True).out
    assert all(word in report for word in ("parameters", "96 tokens", "epochs", "step time", "memory", "projected"))
    before = snapshot(reference)
    train(dataset, reference, dry_run=True, overwrite=True)
    said = train(dataset, reference, dry_run=True, resume=True, max_iters=20).err
    assert "would continue" in said and "resuming" not in said
    assert not (tmp_path / "new").exists() and snapshot(reference) == before


def test_a_terminal_gets_a_bar_and_lines_that_fit_and_a_log_gets_whole_lines(dataset, tmp_path):
    process = train(dataset, tmp_path / "log")
    assert "\r" not in process.out + process.err and re.search(r"^step 7/12 \| loss .* GB$", process.out, re.MULTILINE)
    reader, terminal = pty.openpty()
    command = [sys.executable, ROOT / "train.py", *flags(TINY | {"dataset": dataset, "out_dir": "bar"})]
    subprocess.run(["stty", "cols", "80", "rows", "30"], stdin=terminal, check=True)
    subprocess.run(command, stdout=terminal, stderr=terminal, cwd=tmp_path, check=True)
    os.set_blocking(reader, False)
    with open(reader, "rb", buffering=0) as screen:
        text = b"".join(iter(screen.read, None)).decode()
    lines = re.split("[\r\n]", text.partition("the data begins")[2].partition("to try it")[0])
    assert max(map(len, lines)) < 80 and any(re.search(r"12/12 .*loss \S+ \S+ tokens/s *$", line) for line in lines)
    assert f"{column(tmp_path / 'bar', 'val_bits_per_byte')[-1]:.3f} bits a byte" in text
    assert text.splitlines()[-1] == "to try it: python sample.py --ckpt=bar"


def test_by_default_a_log_gets_the_evaluations_and_metrics_get_every_tenth_step(dataset, tmp_path):
    process = train(dataset, tmp_path, log_interval="auto", max_iters=200, eval_interval=100)
    assert len(column(tmp_path, "loss")) == 20 and process.out.count("evaluated") == 2
    assert process.out.count("tokens/s") <= column(tmp_path, "seconds")[-1] / 30


def test_escape_sequences_in_data_and_samples_are_spelt_out(tmp_path):
    (tmp_path / "text.txt").write_text("\x1b[2J\x9b\x07" * 500)
    run("prepare.py", input=tmp_path / "text.txt", out_dir=tmp_path / "data", tokenizer="char", val_fraction=0)
    process = train(tmp_path / "data", tmp_path / "run", sample_tokens=20)
    assert not set("\x1b\x9b\x07") & set(process.out + process.err) and "\\x1b" in process.out
    assert "the data begins: '\\x1b[2J" in process.err


def test_too_little_text_gets_advice(dataset, reference, tmp_path):
    run(
        "prepare.py",
        input=write_text(tmp_path / "t.txt", stories(6)),
        out_dir=tmp_path / "data",
        tokenizer=dataset,
        val_fraction=0.2,
    )
    process = train(
        tmp_path / "data", tmp_path / "run", max_iters=200, eval_interval=20, schedule="constant", log_interval=0
    )
    assert "val_loss is measured on" in process.err
    assert re.search("is memorising|far worse than the best", process.out)


@pytest.mark.parametrize(
    "settings", [pytest.param({}, marks=pytest.mark.slow), {"budget_minutes": 0.8}], ids=["plain", "budget"]
)
def test_on_a_page_of_text_a_default_run_beats_guessing_and_says_what_to_do_instead(tmp_path, settings):
    (tmp_path / "page.txt").write_text(inspect.getsource(json.decoder)[:3000])
    run("prepare.py", input=tmp_path / "page.txt", out_dir=tmp_path / "data")
    process = run("train.py", dataset=tmp_path / "data", out_dir=tmp_path / "run", dtype="float32", **settings)
    assert column(tmp_path / "run", "val_loss")[-1] < math.log(saved(tmp_path / "run")["settings"]["vocab_size"]) - 0.5
    assert "only recite" in process.err and "train.py --init_from=" in process.err


@pytest.mark.parametrize(("steps", "warmup"), [(9, 0), (200, 20), (2000, 100), (100_000, 100)])
def test_warmup_follows_the_length(steps, warmup):
    assert Settings(max_iters=steps).warmup_iters == warmup


def test_clear_errors_before_training(dataset, tmp_path):
    start_training(dataset, tmp_path, block_size=10**6).is_refused("needs at least 1000001")
    start_training(dataset, tmp_path, device="cuda:99").is_refused("cuda:99", "--device=cpu")
    start_training(dataset, tmp_path, init_std=1e30).is_refused("not finite before any training")
    start_training(dataset, tmp_path, faults.during(tmp_path, None, faults.run_out_of_memory)).is_refused(
        "--batch_size"
    )


def test_a_process_without_rows_takes_part_in_compiling(dataset, tmp_path):
    count = faults.at_start(tmp_path, faults.count_compilations, tmp_path / "count")
    train(dataset, tmp_path / "two", count, ranks=2, batch_size=1, max_iters=2, compile=True)
    train(dataset, tmp_path / "one", batch_size=1, max_iters=2)
    assert_close_runs(tmp_path / "one", tmp_path / "two")


def test_a_run_that_waits_for_its_data_says_so_once(dataset, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\nfrom parts.batches import Data\nfrom parts import log\n"
        "log._TOLERATED_WAIT, _read = 0.2, Data.read_step\n"
        "Data.read_step = lambda self, step: time.sleep(0.3) or _read(self, step)"
    )
    printed = train(dataset, tmp_path / "run", tmp_path / "slow.py", max_iters=4).out
    assert printed.count("waiting for data") == 1 and "prepare.py" in printed
