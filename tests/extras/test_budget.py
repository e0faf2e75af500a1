"""--budget_minutes: what the rule chooses, and that a run keeps to its choices. bench/budget.py has the clock."""

import itertools
import math
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import faults
import pytest
import torch
from helpers import (
    ROOT,
    Process,
    assert_same_run,
    column,
    flags,
    fork_with,
    free_port,
    run,
    saved,
    snapshot,
    stories,
    write_jsonl,
    write_text,
)

from configurator import build
from extras.budget import rule
from extras.budget.planner import LengthCorrection, Times
from parts.assembly import with_variant_settings
from parts.distributed import World
from parts.memory import activation_bytes, count_parameters, state_bytes
from parts.progress import Progress
from parts.recipe import TextSize
from train import Settings

BRIEF = {"budget_minutes": 0.8, "device": "cpu", "dtype": "float32"}  # on so little text it takes seconds


@pytest.fixture(scope="module")
def little(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("little")
    run("prepare.py", input=write_text(folder / "a.txt", stories(70)), out_dir=folder / "data", tokenizer=dataset)
    return folder / "data"


def situation(seconds=60, speed=1e11, tokens=1e12, **fixed):
    """`speed` is in FLOP/s, at six for a weight and a token."""
    ranks, on_cpu = fixed.pop("processes", 1), speed < 1e12
    text = TextSize(tokens, 50 * tokens, tokens / 100, 0, tokens / 4)
    can_sample = on_cpu and "budget_minutes" in fixed
    return rule.Situation({"vocab_size": 4096} | fixed, text, seconds, speed / 6, ranks, on_cpu, 8e10, can_sample)


def seconds_of(cfg, s):
    return tokens_of(cfg) * rule.cost_per_token(vars(cfg)) / s.speed


def settings_of(s):
    return build(Settings, rule.choose(s) | s.given)


def tokens_of(cfg):
    return cfg.max_iters * cfg.batch_size * cfg.gradient_accumulation_steps * cfg.block_size


@pytest.mark.parametrize(("speed", "processes"), [(2e10, 1), (1e11, 3), (3e13, 1), (3e15, 8)])
def test_the_rule_spends_the_time_on_a_model_that_grows_with_it(speed, processes):
    widths = []
    for seconds in (20, 60, 900, 86_400):
        s = situation(seconds, speed, processes=processes)
        cfg = settings_of(s)
        assert seconds_of(cfg, s) == pytest.approx(seconds, rel=0.02)
        assert cfg.gradient_accumulation_steps % processes == 0 and cfg.max_iters > 50 and not cfg.qk_norm
        widths.append(cfg.n_embd)
    assert widths == sorted(widths) and widths[0] < widths[-1]


def test_a_head_start_gets_a_longer_context_and_a_wider_model_sooner():
    three_minutes = {"seconds": 170, "speed": 6e10, "tokens": 3e6, "budget_minutes": 3, "vocab_size": 8192}
    with_it = settings_of(situation(**three_minutes))
    without = settings_of(situation(**three_minutes, head_start=False))
    assert (with_it.n_embd, with_it.block_size) == (128, 256)
    assert (without.n_embd, without.block_size) == (96, 128)
    assert settings_of(situation(**three_minutes | {"tokens": 1e5})).block_size == 128
    for without_circuit in ({"qk_norm": True}, {"n_layer": 1}, {"n_head": 8}):
        assert settings_of(situation(**three_minutes, **without_circuit)).block_size == 128


def test_a_large_budget_gets_about_twenty_tokens_a_weight():
    cfg = settings_of(situation(86_400, 3e15, processes=8))
    assert 15 < tokens_of(cfg) / (12 * cfg.n_layer * cfg.n_embd**2) < 60


GIVEN = [{"n_embd": 100}, {"n_head": 5}, {"n_kv_head": 3}, {"n_layer": 7}, {"block_size": 300}, {"batch_size": 7}]
GIVEN += [{"gradient_accumulation_steps": 3}, {"max_iters": 200}, {"optimizer": "adamw"}, {"mlp_hidden": 500}]


def test_what_is_given_is_kept_and_the_rest_fits_around_it():
    for one, other in itertools.combinations(GIVEN, 2):
        if (one | other).keys() in ({"n_embd", "n_kv_head"}, {"n_head", "n_kv_head"}):  # 3 divides neither
            continue
        s = situation(**one | other)
        cfg = settings_of(s)
        assert not rule.choose(s).keys() & s.given.keys()
        assert seconds_of(cfg, s) == pytest.approx(60, rel=0.4 if "max_iters" in s.given else 0.05), s.given


def test_little_text_is_regularised_and_not_repeated_without_end():
    little, plenty = settings_of(situation(9000, tokens=50_000)), settings_of(situation(9000))
    assert tokens_of(little) <= 11 * 50_000 and little.n_embd < plenty.n_embd and little.block_size == 128
    assert little.weight_decay > 10 * plenty.weight_decay
    assert (little.schedule, plenty.schedule) == ("averaged", "wsd")


def test_repeated_text_that_the_model_is_too_small_to_memorise_gets_weight_decay_alone():
    cfg = settings_of(situation(900, tokens=280_000, n_embd=96))  # as Tiny Shakespeare
    assert tokens_of(cfg) == pytest.approx(8 * 280_000, rel=0.01) and cfg.weight_decay > 0.3
    assert (cfg.schedule, cfg.dropout, cfg.tie_embeddings) == ("wsd", 0, False)


@pytest.mark.parametrize(("stride", "windows_a_token"), [(0, 1), (32, 4)])
def test_given_epochs_are_counted_as_the_run_counts_them(stride, windows_a_token):
    cfg = settings_of(situation(tokens=10_000, epochs=2, block_size=128, stride=stride))  # the blend holds 500,000
    assert tokens_of(cfg) == pytest.approx(2 * 500_000 * windows_a_token, rel=0.01)


def test_the_same_command_resumes_and_the_config_repeats_the_run(little, tmp_path):
    command = BRIEF | {"dataset": little, "out_dir": tmp_path / "run", "n_layer": 1, "n_embd": 32}
    command |= {"compile": False, "muon_lr": "auto"}
    first = run("train.py", **command, stop_after=3)
    chosen = saved(tmp_path / "run")["settings"]
    assert f"{chosen['max_iters']:,} steps of" in first.err and "1 layers of width" in first.err
    assert "budget:" not in run("train.py", **command).err
    assert saved(tmp_path / "run")["settings"] == chosen
    assert saved(tmp_path / "run")["step"] == chosen["max_iters"]

    again = run("train.py", tmp_path / "run" / "config.py", out_dir=tmp_path / "again")
    assert "nothing to choose" in again.err
    torch.testing.assert_close(saved(tmp_path / "run")["model"], saved(tmp_path / "again")["model"], rtol=0, atol=0)
    assert column(tmp_path / "again", "val_loss")[-1] < math.log(chosen["vocab_size"]) - 1

    Process("train.py", **command | {"budget_minutes": 2}).is_refused("--budget_minutes=0.8", "--overwrite")
    for kind in ("hf", "gguf", "llama2c"):
        run("export.py", ckpt=tmp_path / "run", format=kind, out=tmp_path / kind)
    assert "LlamaForCausalLM" in (tmp_path / "hf" / "config.json").read_text()


@pytest.mark.slow
def test_a_run_that_slows_down_is_shortened_and_its_config_still_repeats_it(little, tmp_path):
    slow = faults.during(tmp_path, None, faults.lose_time_once_training, tmp_path / "run", 1.2)
    command = BRIEF | {"budget_minutes": 0.3, "dataset": little, "n_embd": 32, "block_size": 32, "warmup_iters": 1}
    command |= {"batch_size": 2, "gradient_accumulation_steps": 1, "schedule": "wsd"}
    process = run("train.py", slow, **command, out_dir=tmp_path / "run")
    planned = int(re.search(r"([\d,]+) steps of", process.err)[1].replace(",", ""))
    steps = saved(tmp_path / "run")["step"]
    assert steps < 20 < planned and f"will have {steps} steps" in process.err
    assert column(tmp_path / "run", "lr")[-1] < 0.5 * saved(tmp_path / "run")["settings"]["learning_rate"]
    run("train.py", tmp_path / "run" / "config.py", out_dir=tmp_path / "again")
    torch.testing.assert_close(saved(tmp_path / "run")["model"], saved(tmp_path / "again")["model"], rtol=0, atol=0)


@pytest.mark.slow
def test_a_pause_costs_no_steps(little, tmp_path):
    pause = faults.during(tmp_path, None, faults.pause_once_training, tmp_path / "run", tmp_path / "paused", 12)
    command = BRIEF | {"budget_minutes": 0.2, "dataset": little, "n_embd": 32, "out_dir": tmp_path / "run"}
    planned = int(re.search(r"([\d,]+) steps of", run("train.py", pause, **command).err)[1].replace(",", ""))
    assert (tmp_path / "paused").exists() and saved(tmp_path / "run")["step"] > planned / 2 > 10


def test_a_budgets_steps_exchange_no_python_objects(little, tmp_path):
    spy = "import torch.distributed as _d\n_gather = _d.all_gather_object\n"
    (tmp_path / "spy.py").write_text(
        spy + "_d.all_gather_object = lambda *a: print('gathered', flush=True) or _gather(*a)"
    )
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = BRIEF | {
        "dataset": little,
        "out_dir": tmp_path / "run",
        "stop_after": 9,
        "log_interval": 1,
        "n_embd": 32,
    }
    ranks = [Process("train.py", tmp_path / "spy.py", env=shared | {"RANK": str(n)}, **command) for n in range(2)]
    before, steps, _ = re.split("step [19]/", [process.succeeds() for process in ranks][0].out)
    assert "gathered" in before and "gathered" not in steps
    assert saved(tmp_path / "run")["settings"]["gradient_accumulation_steps"] % 2 == 0


def test_a_lower_rate_for_a_budget_lowers_muons_too():
    usual = settings_of(situation())
    assert settings_of(situation(learning_rate=usual.learning_rate / 10)).muon_lr == pytest.approx(
        usual.muon_lr / 10, rel=0.05
    )


def test_a_budget_in_flops_is_met_and_is_the_same_run_when_resumed_or_on_more_processes(little, tmp_path):
    command = {"budget_flops": 2e9, "n_embd": 36, "n_head": 3, "dataset": little, "device": "cpu", "dtype": "float32"}
    for name, stop in (("whole", 0), ("parts", 4), ("parts", 0)):
        run("train.py", **command, out_dir=tmp_path / name, stop_after=stop)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    shared = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for process in [
        Process("train.py", env=shared | {"RANK": str(n)}, out_dir=tmp_path / "three", **command) for n in range(3)
    ]:
        process.succeeds()
    assert column(tmp_path / "three", "flops") == column(tmp_path / "whole", "flops")
    assert column(tmp_path / "three", "val_loss") == pytest.approx(column(tmp_path / "whole", "val_loss"), rel=0.01)
    run("train.py", **command, out_dir=tmp_path / "costly", variants="hrm", hrm_steps=9)
    for name in ("whole", "costly"):
        assert column(tmp_path / name, "flops")[-1] == pytest.approx(2e9, rel=0.05)
    assert column(tmp_path / "costly", "tokens")[-1] < 0.7 * column(tmp_path / "whole", "tokens")[-1]


def test_a_larger_budget_goes_on_with_the_same_model_and_ends_better(dataset, tmp_path):
    command = {"dataset": dataset, "n_embd": 32, "device": "cpu", "dtype": "float32", "eval_iters": 0}
    run("train.py", **command, budget_flops=2e9, out_dir=tmp_path / "whole")
    before = saved(tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "parts")
    for smaller_or_unasked in ({"budget_flops": 1e9, "resume": True}, {"budget_flops": 4e9}):
        Process("train.py", **command, **smaller_or_unasked, out_dir=tmp_path / "whole").is_refused("a larger one")
    for name, stop in (("whole", 0), ("parts", before["step"] + 3), ("parts", 0)):
        done = run("train.py", budget_flops=4e9, resume=True, device="cpu", out_dir=tmp_path / name, stop_after=stop)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    after = saved(tmp_path / "whole")
    assert after["progress"]["flops"] == pytest.approx(4e9, rel=0.05) and "fresh run" not in done.err
    assert after["progress"]["best_loss"] < before["progress"]["best_loss"] and after["settings"]["n_embd"] == 32
    assert column(tmp_path / "whole", "lr")[-1] < 0.1 * after["settings"]["learning_rate"]

    far_more = run("train.py", budget_flops=4e13, resume=True, out_dir=tmp_path / "whole", stop_after=after["step"] + 1)
    assert "a fresh run" in far_more.err
    assert saved(tmp_path / "whole", "best.pt")["progress"]["best_loss"] == after["progress"]["best_loss"]


def test_added_steps_are_corrected_too_although_the_rate_is_already_falling():
    cfg = build(Settings, {"max_iters": 400, "eval_interval": 0, "schedule": "wsd", "decay_fraction": 0.6})
    progress = Progress(step=300)
    faster_than_in_the_trial = SimpleNamespace(
        progress=progress, clock=lambda: 0.4 * (progress.step - 300), world=World(torch.device("cpu"))
    )
    correction, changes = LengthCorrection(faster_than_in_the_trial, Times(step=0.6), 60, math.inf, False), {}
    while not changes and progress.step < 400:
        progress.step += 1
        changes = correction.after_step(vars(cfg))
    vars(cfg).update(changes)
    assert 0.4 * (cfg.max_iters - 300) == pytest.approx(60, abs=2) and cfg.lr_decay_iters == cfg.max_iters


def test_more_minutes_add_no_steps_once_the_text_is_used_up(little, tmp_path):
    run("train.py", **BRIEF, dataset=little, out_dir=tmp_path, n_layer=1, n_embd=32)
    before = snapshot(tmp_path)
    assert "so little text" in run("train.py", budget_minutes=20, resume=True, out_dir=tmp_path).err
    assert snapshot(tmp_path) == before


def test_the_softmax_is_sampled_only_where_that_buys_steps():
    def is_sampled(*arguments, **settings):
        return settings_of(situation(*arguments, **settings)).sampled_softmax > 0

    assert is_sampled(budget_minutes=1) and not is_sampled(budget_flops=6e12)
    assert not is_sampled(budget_minutes=1, tokens=20_000)  # which ends early anyway
    assert not is_sampled(60, 3e13, budget_minutes=1)


def test_less_memory_means_a_smaller_pass_and_then_a_smaller_model():
    roomy = situation(3600, 3e14)
    plans = [rule.choose(replace(roomy, memory=memory)) for memory in (8e10, 1e10, 1e9)]
    assert plans[0]["n_embd"] == plans[1]["n_embd"] > plans[2]["n_embd"]
    assert plans[0]["batch_size"] > plans[1]["batch_size"]
    for variants, memory in itertools.product(("", "speedrun"), (2e8, 1e9, 4e9)):
        s = replace(roomy, memory=memory, given={"variants": variants, "vocab_size": 4096})
        cfg = build(with_variant_settings(Settings, variants), rule.choose(s) | s.given)
        state = state_bytes(count_parameters(vars(cfg)), vars(cfg), 1)
        assert state + activation_bytes(vars(cfg), cfg.batch_size, torch.float32) < 0.8 * memory
        assert cfg.qk_norm == (variants == "speedrun" and cfg.n_embd >= 256)


@pytest.mark.parametrize("error", ["torch.OutOfMemoryError", "RuntimeError('MPS backend out of memory')"])
def test_a_trial_that_runs_out_of_memory_is_followed_by_a_smaller_one(little, tmp_path, error):
    limit = f"    if batch.tokens.size(0) > 1:\n        raise {error}\n    return net(batch.tokens"
    fork = fork_with(tmp_path, [("    return net(batch.tokens", limit)], "train.py")
    command = BRIEF | {"dataset": little, "out_dir": tmp_path / "run", "stop_after": 1, "block_size": 64}
    run("train.py", **command, root=fork)
    chosen = saved(tmp_path / "run")["settings"]
    assert chosen["batch_size"] == 1 < chosen["gradient_accumulation_steps"]


def test_a_budget_does_not_take_over_another_run(little, trained):
    Process("train.py", **BRIEF, dataset=little, out_dir=trained, resume=True).is_refused("no such budget")


def test_a_dry_run_says_the_choices_and_writes_nothing(little, tmp_path):
    process = run("train.py", **BRIEF, dataset=little, out_dir=tmp_path / "run", dry_run=True, n_head=3, n_layer=1)
    assert "so little text" in process.err and "projected duration" in process.out and not (tmp_path / "run").exists()


def test_too_small_a_budget_gives_the_least(little, tmp_path):
    process = Process("train.py", budget_minutes=0.001, dataset=little, out_dir=tmp_path / "run")
    least = re.search(r"--budget_minutes=(\d+\.?\d*\d)", process.is_refused("too small").err)
    assert float(least[1]) > 0.001 and not (tmp_path / "run").exists()


def test_a_fine_tune_keeps_its_shape(little, trained, tmp_path):
    command = BRIEF | {"dataset": little, "out_dir": tmp_path, "init_from": trained, "variants": "lora"}
    run("train.py", **command, stop_after=2)
    run("train.py", **command)
    before, after = saved(trained)["settings"], saved(tmp_path)["settings"]
    assert all(before[key] == after[key] for key in ("n_layer", "n_embd", "n_kv_head", "max_context", "rope_theta"))
    assert after["optimizer"] == "adamw" and saved(tmp_path)["step"] == after["max_iters"] != before["max_iters"]
    assert column(tmp_path, "val_loss")[-1] < 1.1 * column(trained, "val_loss")[-1]


def test_long_conversations_get_a_long_context(tmp_path):
    chats = [{"prompt": tale, "completion": " ".join(stories(12, n))} for n, tale in enumerate(stories(60))]
    run("prepare.py", input=write_jsonl(tmp_path / "chats.jsonl", chats), out_dir=tmp_path / "data", tokenizer="char")
    command = BRIEF | {"dataset": tmp_path / "data", "out_dir": tmp_path / "run", "n_embd": 32, "stop_after": 1}
    run("train.py", **command)
    assert saved(tmp_path / "run")["settings"]["block_size"] == 2048


def test_a_stream_gets_the_context_of_an_endless_text(little, tmp_path):
    for seed in (1, 2):
        write_jsonl(tmp_path / str(seed) / "train.jsonl", [{"text": tale} for tale in stories(300, seed)])
    names = [f"hf:{tmp_path / name}" for name in "12"]
    command = BRIEF | {"budget_minutes": 2, "tokenizer": little, "n_embd": 32, "eval_iters": 1}
    for step in (2, 3):
        run("train.py", **command, stop_after=step, dataset=dict.fromkeys(names, 1), out_dir=tmp_path / "run")
    assert saved(tmp_path / "run")["step"] == 3 and saved(tmp_path / "run")["settings"]["block_size"] in (128, 256)


@pytest.mark.slow
def test_under_torchrun_it_shards(little, tmp_path):
    command = BRIEF | {
        "budget_minutes": 0.8,
        "dataset": little,
        "out_dir": tmp_path,
        "n_layer": 1,
        "n_embd": 32,
        "fsdp": True,
    }
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*launcher, "--nproc_per_node=2", ROOT / "train.py", *flags(command)], capture_output=True)
    assert done.returncode == 0 and (tmp_path / "finished").exists(), done.stderr.decode()
    assert column(tmp_path, "val_loss")[-1] < math.log(saved(tmp_path)["settings"]["vocab_size"]) - 1
