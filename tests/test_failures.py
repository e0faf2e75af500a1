"""Kills, signals, full disks, divergence and damaged data, with real processes."""

import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import time

import faults
import pytest
import torch
from helpers import (
    ROOT,
    STARTED,
    TINY,
    assert_close_runs,
    assert_same_run,
    column,
    flags,
    free_port,
    metrics,
    run,
    saved,
    snapshot,
    start_ranks,
    start_training,
    torchrun,
    train,
    wait_until,
)


def kill_until_done(dataset, folder, kills, **settings):
    settings |= {"max_iters": 12 * kills, "dropout": 0.1, "save_interval": 1, "eval_interval": 3, "keep_last": 2}
    train(dataset, folder / "whole", **settings)
    rng, out_dir = random.Random(kills), folder / "killed"
    for _ in range(kills):
        process = start_training(dataset, out_dir, **settings)
        sign = rng.choice(["the data begins", "step ", "evaluated", ".tmp"])
        wait_until(lambda: sign in f"{process.err} {process.out} {list(out_dir.glob('*'))}")  # noqa: B023
        time.sleep(rng.choice([0, rng.random() * 0.03]))
        assert process.send(signal.SIGKILL).wait().code == -signal.SIGKILL
    train(dataset, out_dir, **settings)
    assert_same_run(folder / "whole", out_dir)
    assert sorted(os.listdir(out_dir)) == sorted(os.listdir(folder / "whole"))


@pytest.mark.parametrize(
    ("settings", "kills"),
    [
        ({}, 3),
        pytest.param({"optimizer": "muon", "dtype": "float16"}, 8, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_kills_at_any_moment_change_nothing(dataset, domains, tmp_path, settings, kills):
    kill_until_done({str(dataset): 2, str(domains): 1}, tmp_path, kills, **settings)


@pytest.fixture(scope="module")
def unbroken_pair(dataset, tmp_path_factory):
    train(dataset, out_dir := tmp_path_factory.mktemp("pair"), dropout=0.1, ranks=2)
    return out_dir


@pytest.mark.parametrize(
    ("name", "during"),
    [
        ("SIGTERM", "training"),
        pytest.param("SIGINT", "training", marks=pytest.mark.slow),
        ("SIGUSR1", "not training"),
        pytest.param("SIGQUIT", "not training", marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_one_rank_saves_and_stops_all(dataset, unbroken_pair, tmp_path, name, during):
    settings = {"dropout": 0.1, "ranks": 2}
    fault = faults.during(tmp_path, [7], faults.send, getattr(signal, name), rank=1, training=during == "training")
    assert "stopped at step 8" in train(dataset, tmp_path / "parts", fault, **settings).out
    assert saved(tmp_path / "parts")["step"] == 8 and len(column(tmp_path / "parts", "val_loss")) == 1
    assert not (tmp_path / "parts" / "finished").exists()
    train(dataset, tmp_path / "parts", **settings)
    assert_same_run(unbroken_pair, tmp_path / "parts")
    assert (tmp_path / "parts" / "finished").exists()


def test_a_closed_terminal_saves_the_run(dataset, tmp_path):
    keyboard, terminal = pty.openpty()
    settings = TINY | {"dataset": dataset, "out_dir": tmp_path, "max_iters": 10**6, "eval_interval": 0}
    command = ["setsid", "--ctty", sys.executable, ROOT / "train.py", *flags(settings | {"log_interval": 5})]
    STARTED.append(process := subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal))
    os.close(terminal)
    wait_until(lambda: metrics(tmp_path))
    os.close(keyboard)
    assert process.wait(100) == 0 and saved(tmp_path)["step"] >= column(tmp_path, "step")[-1]


def test_under_nohup_a_hangup_changes_nothing(dataset, tmp_path):
    nohup = faults.at_start(tmp_path, faults.ignore, signal.SIGHUP)
    fault = faults.during(tmp_path, None, faults.send, signal.SIGHUP)
    assert "finished at step 12" in train(dataset, tmp_path / "run", nohup, fault).out


@pytest.mark.parametrize("hang", [[faults.hang], pytest.param([faults.send, signal.SIGSTOP], marks=pytest.mark.slow)])
def test_the_other_ranks_give_up_on_a_hung_one_and_say_how_to_find_it(dataset, tmp_path, hang):
    fault = faults.during(tmp_path, [2], *hang, rank=1)
    first, _ = start_ranks(2, dataset, tmp_path / "run", fault, timeout_minutes=0.1)
    first.is_refused("--timeout_minutes", "py-spy")


@pytest.mark.parametrize("eval_interval", [0, 1])
def test_data_that_fails_is_followed_by_a_save(dataset, tmp_path, eval_interval):
    data = shutil.copytree(dataset, tmp_path / "data")
    fault = faults.during(tmp_path, [2], faults.delete_shards, data)
    processes = start_ranks(2, data, tmp_path / "run", fault, eval_interval=eval_interval)
    assert max(process.wait().code for process in processes) == 1 and "stopped at step" in processes[0].out
    assert "Traceback" not in processes[0].err + processes[1].err
    assert 3 <= saved(tmp_path / "run")["step"] == column(tmp_path / "run", "step")[-1] < 12


def test_a_second_ctrl_c_leaves_at_once(dataset, tmp_path):
    process = start_training(
        dataset,
        tmp_path / "run",
        faults.during(tmp_path, [5], faults.hang),
    )
    wait_until(lambda: "stuck" in process.out and (tmp_path / "run" / "latest.pt").exists())
    process.send(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in process.err)
    assert process.send(signal.SIGINT).wait(60).code == 130 and saved(tmp_path / "run")["step"] == 4


def test_a_closed_pipe_does_not_prevent_the_save(dataset, tmp_path):
    fault = faults.during(tmp_path, [5], faults.interrupt_with_a_closed_pipe)
    start_training(dataset, tmp_path / "run", fault).wait()
    assert saved(tmp_path / "run")["step"] == 6


def test_max_minutes_belongs_to_one_invocation(dataset, tmp_path):
    train(dataset, tmp_path, max_minutes=1e-6)
    assert saved(tmp_path)["step"] == 1
    run("train.py", "--resume", out_dir=tmp_path)
    assert saved(tmp_path)["step"] == 12


def test_max_minutes_does_not_restart_with_torchruns_workers(dataset, tmp_path):
    (tmp_path / "wrenlm_clock").write_text(f"{time.monotonic() - 3600}\n")  # left by the first attempt, an hour ago
    env = {"TORCHELASTIC_RUN_ID": "1", "TORCHELASTIC_ERROR_FILE": str(tmp_path / "attempt_1" / "0" / "error.json")}
    assert "stopped at step 1," in train(dataset, tmp_path / "run", max_minutes=59, env=env).out


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(dataset, tmp_path):
    out_dir = tmp_path / "run"
    train(dataset, out_dir, stop_after=4)
    before = (out_dir / "latest.pt").read_bytes()
    full_disk = faults.at_start(tmp_path, faults.fill_the_disk)
    start_training(dataset, out_dir, full_disk).is_refused("File too large", "intact")
    assert (out_dir / "latest.pt").read_bytes() == before and not list(out_dir.glob("*.tmp"))
    train(dataset, out_dir)
    assert column(out_dir, "step") == list(range(1, 13))


def test_an_unwritable_out_dir_is_found_before_training(dataset, tmp_path):
    (tmp_path / "file").touch()
    assert "step" not in start_training(dataset, tmp_path / "file" / "run").is_refused("cannot write").out


def test_one_ranks_nan_makes_all_skip(dataset, tmp_path):
    fault = faults.during(tmp_path, [4, 5], faults.scale, float("nan"), rank=1)
    process = train(dataset, tmp_path / "run", fault, ranks=2, snapshot_interval=2, max_skipped=3)
    assert column(tmp_path / "run", "skipped") == [0] * 4 + [1] + [2] * 7 and "step 5 skipped" in process.out
    weights = [saved(tmp_path / "run", f"snapshot_{step:08d}.pt")["model"]["norm.weight"] for step in (4, 6, 8)]
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[1], weights[2])


@pytest.mark.parametrize("settings", [{"stop_after": 7}, {"dtype": "float16", "optimizer": "muon"}], ids=str)
def test_a_diverged_attempt_leaves_the_run_as_it_was(dataset, tmp_path, settings):
    train(dataset, tmp_path / "whole")
    train(dataset, out_dir := tmp_path / "run", stop_after=6)
    before = snapshot(out_dir)
    attempt = start_training(
        dataset, out_dir, "--resume", learning_rate=1e30, save_interval=1, max_skipped=3, **settings
    )
    attempt.is_refused("diverged", "--learning_rate")
    assert snapshot(out_dir) | {"metrics.jsonl": 0} == before | {"metrics.jsonl": 0}
    train(dataset, out_dir)
    assert_same_run(tmp_path / "whole", out_dir)


def test_a_second_run_on_one_folder_is_refused_until_the_first_is_gone(dataset, tmp_path):
    first = start_training(dataset, tmp_path / "run", faults.during(tmp_path, [5], faults.hang))
    wait_until(lambda: len(metrics(tmp_path / "run")) == 5 and (tmp_path / "run" / "latest.pt").exists())
    start_training(dataset, tmp_path / "run").is_refused("another run is using")
    start_training(dataset, tmp_path / "run", "--overwrite").is_refused("another run is using")
    first.send(signal.SIGKILL).wait()
    assert "from step 4" in train(dataset, tmp_path / "run").err


@pytest.mark.parametrize(
    ("damage", "word"),
    [(None, "is missing"), (b"\1\0", "has 2 bytes"), (b"\xff" * 10000, "id 65535")],
    ids=["missing", "short", "id"],
)
def test_a_damaged_shard_is_named(dataset, tmp_path, damage, word):
    shard = shutil.copytree(dataset, tmp_path / "data") / "train_00001.bin"
    shard.write_bytes(damage) if damage else shard.unlink()
    start_training(shard.parent, tmp_path / "run").is_refused(shard.name, word)


@pytest.mark.slow
def test_torchrun_prints_a_mistake_once(tmp_path):
    output = torchrun("--standalone --nproc_per_node=3", dataset="mistyped", out_dir=tmp_path).communicate(timeout=200)[
        0
    ]
    assert output.count("there is no dataset") == 1


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
@pytest.mark.slow
def test_ending_torchrun_saves_the_run(dataset, tmp_path, name):
    out_dir = tmp_path / "run"
    launcher = torchrun(
        "--standalone --nproc_per_node=2", dataset=dataset, out_dir=out_dir, max_iters=10**6, eval_interval=0
    )
    wait_until(lambda: metrics(out_dir))
    launcher.send_signal(getattr(signal, name))
    assert "stopped at step" in launcher.communicate(timeout=100)[0]
    assert saved(out_dir)["step"] == column(out_dir, "step")[-1]


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
@pytest.mark.slow
def test_two_machines_survive_a_killed_worker(dataset, tmp_path, rendezvous):
    train(dataset, tmp_path / "whole")
    fault = faults.during(tmp_path, [6], faults.die_once, tmp_path / "died", rank=1)
    options = f"--nnodes=2 --nproc_per_node=1 --max-restarts=3 --rdzv-backend={rendezvous}"
    options += f" --rdzv-endpoint=127.0.0.1:{free_port()}"
    # With fixed ranks the second machine gets a folder of its own, to show that it neither needs nor writes one.
    folders = [tmp_path / "run", tmp_path / ("other" if rendezvous == "static" else "run")]
    launchers = [
        torchrun(f"{options} --node-rank={node}", fault, "--overwrite", dataset=dataset, out_dir=folders[node])
        for node in (0, 1)
    ]
    try:
        output = "".join(launcher.communicate(timeout=120)[0] for launcher in launchers)
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert [launcher.returncode for launcher in launchers] == [0, 0] and "from step 4" in output, output
    assert not (tmp_path / "other").exists()
    assert_close_runs(tmp_path / "whole", tmp_path / "run")


def test_a_restart_clears_the_key_that_nccl_leaves_after_a_timeout(dataset, tmp_path):
    port = free_port()
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)  # as torchrun's
    store.set("exception_dump", "1")
    env = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    for process in [start_training(dataset, tmp_path, env=env | {"RANK": str(rank)}, max_iters=1) for rank in (0, 1)]:
        process.succeeds()
    assert not store.check(["exception_dump"])
