"""Replacing a run, going back in one and branching from one, none of which may lose anything."""

import itertools
import os
import shlex
import shutil

import faults
import pytest
import torch
from helpers import (
    Process,
    assert_same_run,
    column,
    fork_with,
    metrics,
    run,
    saved,
    snapshot,
    start_training,
    train,
)


@pytest.fixture(scope="module")
def whole(dataset, tmp_path_factory):
    train(dataset, out_dir := tmp_path_factory.mktemp("whole") / "run", snapshot_interval=4, dropout=0.1)
    return out_dir


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "my run")


def test_a_ruined_run_names_the_way_back_and_that_way_works(copy):
    process = run("train.py", "--resume", out_dir=copy, max_iters=20, learning_rate=30)
    assert process.out.count("far worse than the best") == 2
    flag = shlex.split(process.out.rpartition("run with ")[2])[0]
    ruined = saved(copy)["model"]
    run("train.py", flag, max_iters=16)
    assert column(copy, "step") == list(range(1, 17)) and max(column(copy, "loss")) < 6
    torch.testing.assert_close(saved(copy / "set_aside" / "1")["model"], ruined)
    assert column(copy / "set_aside" / "1", "step") == list(range(1, 21))


def test_going_back_is_exact_and_later_checkpoints_are_not_picked_up(whole, copy):
    file = copy / "snapshot_00000004.pt"
    run("train.py", resume_from=file, stop_after=6)
    assert (saved(copy)["step"], saved(copy, "best.pt")["step"]) == (6, 4) and not (copy / "finished").exists()
    aside = {path.name for path in (copy / "set_aside" / "1").glob("*.pt")}
    assert aside == {"latest.pt", "best.pt", *(f"snapshot_{step:08d}.pt" for step in (4, 8, 12))} and file.exists()
    assert "from step 6" in run("train.py", resume_from=file).err
    assert_same_run(whole, copy)


def test_a_branch_leaves_its_trunk_alone_and_the_same_command_continues_it(whole, copy, tmp_path):
    before, branch = snapshot(copy), {"resume_from": copy / "snapshot_00000008.pt", "out_dir": tmp_path / "branch"}
    run("train.py", **branch, stop_after=10)
    assert "from step 10" in run("train.py", **branch).err
    assert_same_run(whole, tmp_path / "branch")
    assert snapshot(copy) == before
    Process("train.py", **branch | {"resume_from": copy / "best.pt"}).is_refused("holds another run")
    Process("train.py", resume_from=copy / "mistyped.pt").is_refused("no file")


def test_the_best_is_counted_afresh_when_val_loss_changes_its_meaning(dataset, domains, tmp_path):
    easy, hard = str(dataset), f"{domains}:maths"
    train({easy: 1, hard: 0.001}, tmp_path, max_iters=40, patience=2, stop_after=24, schedule="constant")
    old_best = saved(tmp_path)["progress"]["best_loss"]
    process = run("train.py", "--resume", out_dir=tmp_path, dataset={easy: 0.001, hard: 1})
    later = column(tmp_path, "val_loss")[6:]
    assert "are reset" in process.err and len(later) == 4 and min(later[:2]) > old_best
    assert saved(tmp_path, "best.pt")["progress"]["record"]["val_loss"] == min(later)
    assert saved(tmp_path / "set_aside" / "1", "best.pt")["progress"]["best_loss"] == old_best


def test_overwrite_deletes_the_old_run_only_when_the_new_one_has_finished(dataset, whole, copy):
    for name in ("snapshot_resnet.pt", "recent_ideas.pt", "mine.pt.tmp", "snapshot_00000001.pt"):
        torch.save({"weights": torch.ones(1)}, copy / name)
    mine = {name: (copy / name).read_bytes() for name in ("snapshot_resnet.pt", "recent_ideas.pt", "mine.pt.tmp")}
    (notes := copy / "code" / "20241225").mkdir()
    before = snapshot(copy)
    start_training("mistyped", copy, "--overwrite").is_refused("mistyped")
    start_training(dataset, copy, "--overwrite", init_std=1e30).is_refused("not finite")
    assert snapshot(copy) == before

    assert "kept in" in train(dataset, copy, "--overwrite", n_layer=1, max_iters=6, stop_after=5).err
    assert_same_run(whole, copy / "set_aside" / "2")
    assert "kept in" not in train(dataset, copy, n_layer=1, max_iters=6).err
    assert column(copy, "step") == list(range(1, 7)) and not list(copy.glob("snapshot_0*"))
    assert saved(copy, "best.pt")["settings"]["n_layer"] == 1 and "n_layer = 1" in (copy / "config.py").read_text()
    assert {name: (copy / name).read_bytes() for name in mine} == mine and notes.exists()
    assert os.listdir(copy / "set_aside") == ["1"] and (copy / "set_aside" / "1" / "snapshot_00000001.pt").exists()


def test_an_overwrite_that_fails_says_where_the_old_run_is_and_the_next_one_leaves_it_there(dataset, whole, copy):
    failed = start_training(dataset, copy, "--overwrite", learning_rate=1e30, max_skipped=2).is_refused("diverged")
    assert f"kept in {copy / 'set_aside' / '1'}" in failed.err
    train(dataset, copy, "--overwrite")
    assert_same_run(whole, copy / "set_aside" / "1")


def test_an_old_run_that_was_continued_where_it_was_set_aside_is_not_deleted(dataset, copy):
    train(dataset, copy, "--overwrite", stop_after=2)
    run("train.py", "--resume", out_dir=copy / "set_aside" / "1", max_iters=13)
    train(dataset, copy)
    assert saved(copy / "set_aside" / "1")["step"] == 13


def test_the_same_command_continues_an_unfinished_run_with_or_without_overwrite(dataset, whole, copy):
    same = {"dropout": 0.1, "snapshot_interval": 4}
    assert "from step" not in train(dataset, copy, "--overwrite", **same, stop_after=3).err
    assert "from step 3" in train(dataset, copy, "--overwrite", **same, stop_after=6).err
    assert "from step 6" in train(dataset, copy, **same, stop_after=9).err
    assert "from step 9" in train(dataset, copy, "--overwrite", **same).err
    assert_same_run(whole, copy)
    assert not (copy / "set_aside").exists()


@pytest.mark.parametrize("what", ["setting", "left-out setting", "data", "code"])
def test_overwrite_replaces_an_unfinished_run_that_differs_in_anything(dataset, domains, tmp_path, what):
    data, out_dir = shutil.copytree(dataset, tmp_path / "data"), tmp_path / "run"
    command = {"dataset": data, "out_dir": out_dir, "budget_flops": 2e9, "n_layer": 1, "device": "cpu"}
    run("train.py", **command, stop_after=3)
    assert "from step 3" in run("train.py", "--overwrite", **command, stop_after=4).err
    if what == "setting":
        command["seed"] = 1
    elif what == "left-out setting":
        del command["n_layer"]
    elif what == "data":
        shutil.rmtree(data)
        shutil.copytree(domains, data)
    else:
        command["root"] = fork_with(tmp_path, [("import math\n", "import math  # edited\n")], "train.py")
    assert "from step" not in run("train.py", "--overwrite", **command, stop_after=2).err
    assert (saved(out_dir)["step"], saved(out_dir / "set_aside" / "1")["step"]) == (2, 4)


def test_a_write_protected_run_can_be_branched_from(whole, copy, tmp_path):
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    as_a_user = faults.at_start(tmp_path, faults.obey_permissions)
    fork = fork_with(tmp_path, [("import math\n", "import math  # edited\n")], "train.py")
    run("train.py", as_a_user, root=fork, resume_from=copy / "snapshot_00000008.pt", out_dir=tmp_path / "branch")
    assert_same_run(whole, tmp_path / "branch")


@pytest.mark.parametrize("settings", [{"stop_after": 2}, {"learning_rate": 30}], ids=str)
def test_an_overwrite_that_is_stopped_or_learns_nothing_keeps_the_old_run(dataset, whole, copy, settings):
    train(dataset, copy, "--overwrite", **settings)
    assert_same_run(whole, copy / "set_aside" / "1")


def test_a_stranger_of_the_same_step_is_not_taken_for_the_best_and_replaces_nothing(whole, copy):
    earlier = saved(copy, "snapshot_00000004.pt")
    torch.save(saved(copy) | {"model": earlier["model"], "probe": earlier["probe"]}, copy / "another.pt")
    run("train.py", resume_from=copy / "another.pt")
    assert_same_run(whole, copy / "set_aside" / "1")
    assert (copy / "set_aside" / "1" / "snapshot_00000012.pt").read_bytes() == (whole / "latest.pt").read_bytes()


def kill_at_each_change(whole, tmp_path, start):
    """Yields a copy of the run after each of the kills, up to the first that comes after the new run's first step."""
    for count in itertools.count(1):
        copy = shutil.copytree(whole, tmp_path / f"run{count}")
        process = start(copy, faults.at_start(tmp_path, faults.die_at_a_change, count, copy)).wait()
        assert process.code == -9
        if "/12 | loss" in process.out:
            assert count > 5
            return
        places = [copy, *copy.glob("set_aside/*")]
        for file in whole.glob("*.pt"):
            copies = [place / file.name for place in places if (place / file.name).exists()]
            assert file.read_bytes() in [each.read_bytes() for each in copies], file
        assert metrics(whole) in map(metrics, places)
        yield copy


def test_a_kill_at_any_moment_of_going_back_loses_nothing_and_keeps_the_new_rate(whole, tmp_path):
    def start(copy, *faults):
        return Process("train.py", *faults, resume_from=copy / "snapshot_00000004.pt", learning_rate=1e-5)

    outcomes = []
    for copy in kill_at_each_change(whole, tmp_path, start):
        outcomes.append(saved(copy)["step"])
        if saved(copy)["step"] == 12:  # The old run is still in place.
            start(copy).succeeds()
        else:
            run("train.py", "--resume", out_dir=copy)
        assert column(copy, "step") == list(range(1, 13)) and max(column(copy, "lr")[4:]) <= 1e-5
        assert saved(copy, "snapshot_00000008.pt")["settings"]["learning_rate"] == 1e-5
    assert set(outcomes) == {4, 12}


def test_a_kill_at_any_moment_of_overwriting_loses_neither_run(dataset, whole, tmp_path):
    def start(copy, *faults):
        return start_training(dataset, copy, "--overwrite", *faults, n_layer=1)

    train(dataset, tmp_path / "new", n_layer=1)
    for copy in kill_at_each_change(whole, tmp_path, start):
        start(copy).succeeds()
        assert_same_run(tmp_path / "new", copy)
        assert not list(copy.glob("snapshot_0*.pt"))


def test_another_programs_checkpoint_is_never_replaced(dataset, tmp_path):
    torch.save({"weights": torch.ones(1)}, tmp_path / "best.pt")
    before = (tmp_path / "best.pt").read_bytes()
    for flags in ([], ["--overwrite"]):
        assert "--overwrite" not in start_training(dataset, tmp_path, *flags).is_refused("best.pt", "--out_dir").err
    assert (tmp_path / "best.pt").read_bytes() == before


def test_a_save_is_one_file_with_several_names_or_copies_where_there_are_no_links(dataset, whole, tmp_path):
    assert os.path.samefile(whole / "latest.pt", whole / "snapshot_00000012.pt")
    train(dataset, tmp_path / "run", faults.at_start(tmp_path, faults.forbid_links), dropout=0.1)
    assert_same_run(whole, tmp_path / "run")
    assert not os.path.samefile(tmp_path / "run" / "latest.pt", tmp_path / "run" / "best.pt")


def test_a_long_log_is_not_held_in_memory_on_resume(copy):
    usual, lines = metrics(copy)[-1]["peak_memory_gb"], (copy / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    with open(copy / "metrics.jsonl", "wb") as file:
        file.writelines([lines[0]] * 500_000 + lines)
    run("train.py", "--resume", out_dir=copy, max_iters=13)
    assert saved(copy)["progress"]["record"]["peak_memory_gb"] < usual + 0.05
    assert (copy / "metrics.jsonl").stat().st_size > 500_000 * len(lines[0])


def test_resuming_going_back_and_replacing_work_by_the_rules_of_windows(dataset, whole, copy, tmp_path):
    windows = faults.at_start(tmp_path, faults.imitate_windows, copy)
    run("train.py", windows, resume_from=copy / "snapshot_00000004.pt", stop_after=6)
    run("train.py", windows, "--resume", out_dir=copy)
    assert_same_run(whole, copy)
    train(dataset, copy, windows, "--overwrite", max_iters=4)
    assert saved(copy)["step"] == 4
