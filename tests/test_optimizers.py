import pytest
import torch
import transformers
from helpers import assert_same_run, column, randomised, saved, start_training, train

from parts.assembly import build_model
from parts.checkpoint import open_checkpoint
from train import Settings, build_optimizer, learning_rate_at


@pytest.mark.parametrize("schedule", ["cosine", "wsd", "constant"])
def test_schedules_match_transformers_after_warmup(schedule):
    cfg = Settings(schedule=schedule, learning_rate=1.0, warmup_iters=10, max_iters=100)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = {
        "cosine": lambda: transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup(
            optimizer, 10, 100, min_lr=0.1
        ),
        "wsd": lambda: transformers.get_wsd_schedule(optimizer, 10, 40, 100, decay_type="linear", min_lr_ratio=0.1),
        "constant": lambda: transformers.get_constant_schedule_with_warmup(optimizer, 10),
    }[schedule]().lr_lambdas[0]
    expected = [(step + 1) / 10 for step in range(10)] + [theirs(step) for step in range(10, 100)]
    assert [learning_rate_at(step, cfg) for step in range(100)] == pytest.approx(expected)
    assert learning_rate_at(500, cfg) == pytest.approx(1 if schedule == "constant" else 0.1)


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
def test_an_averaged_run_ends_with_the_mean_of_a_constant_runs_last_weights(dataset, tmp_path, optimizer):
    train(dataset, tmp_path / "constant", optimizer=optimizer, schedule="constant", snapshot_interval=1)
    train(dataset, tmp_path / "averaged", optimizer=optimizer, schedule="averaged", decay_fraction=0.25)
    last = [saved(tmp_path / "constant", f"snapshot_{step:08}.pt")["model"] for step in (10, 11, 12)]
    mean = {name: sum(weights[name] for weights in last) / 3 for name in last[0]}
    torch.testing.assert_close(saved(tmp_path / "averaged")["model"], mean, rtol=0, atol=1e-6)
    assert column(tmp_path / "averaged", "val_loss")[-1] != column(tmp_path / "constant", "val_loss")[-1]


def test_the_mean_is_resumed_and_sharded(dataset, tmp_path):
    averaged = {"optimizer": "muon", "schedule": "averaged", "decay_fraction": 0.5}
    train(dataset, tmp_path / "whole", **averaged)
    for stop in (8, 0):
        train(dataset, tmp_path / "resumed", **averaged, stop_after=stop)
        train(dataset, tmp_path / "sharded", **averaged, stop_after=stop, ranks=2, fsdp=True)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    sharded = open_checkpoint(str(tmp_path / "sharded" / "latest.pt"))["model"]
    torch.testing.assert_close(sharded, saved(tmp_path / "whole")["model"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("warmup", [0, 12, 50])
def test_any_warmup_gives_a_rate_above_zero(dataset, tmp_path, warmup):
    process = train(dataset, tmp_path, warmup_iters=warmup)
    assert min(column(tmp_path, "lr")) > 0
    assert ("never reaches its peak" in process.err) == (max(column(tmp_path, "lr")) < 0.01) == (warmup == 50)


@pytest.mark.parametrize(
    ("settings", "std"), [({}, 0.02 / 8**0.5), ({"optimizer": "muon"}, 0), ({"out_std": 0.1}, 0.1)]
)
def test_output_layers_start_as_gpt2s_except_with_muon(settings, std):
    block = build_model(vars(Settings(**settings))).blocks[0]
    assert [layer.out.weight.std().item() for layer in (block.attention, block.mlp)] == pytest.approx(
        [std] * 2, rel=0.05
    )


@pytest.mark.parametrize("name", ["adamw", "muon", "SGD"])
def test_every_parameter_is_in_one_group_and_only_matrices_decay(name):
    model = randomised(build_model({"n_embd": 32, "variants": "classic,hrm", "qk_norm": True}))
    groups = build_optimizer(model, Settings(optimizer=name)).param_groups
    names = {weight: name for name, weight in model.named_parameters()}
    assert sorted(names[weight] for group in groups for weight in group["params"]) == sorted(names.values())
    for group in groups:
        for name in map(names.get, group["params"]):
            assert (group["weight_decay"] == 0) == any(word in name for word in ("norm", "bias", ".gate"))
            assert not (group.get("muon") and ("embedding" in name or "positions" in name))


@pytest.mark.parametrize(("name", "arguments"), [("sgd", {"momentum": 0.9}), ("NAdam", {}), ("Adafactor", {})])
def test_torch_optimizers_train_and_resume(dataset, tmp_path, name, arguments):
    for out_dir, stop in (("whole", 0), ("parts", 5), ("parts", 0)):
        train(dataset, tmp_path / out_dir, optimizer=name, optimizer_args=arguments, stop_after=stop)
    assert column(tmp_path / "whole", "loss") == column(tmp_path / "parts", "loss")
    assert column(tmp_path / "whole", "val_loss")[-1] < column(tmp_path / "whole", "val_loss")[0]


def test_unsuitable_optimizers_are_refused(dataset, tmp_path):
    start_training(dataset, tmp_path, optimizer="LBFGS").is_refused("LBFGS", "several times a step")
    start_training(dataset, tmp_path, optimizer="adamm").is_refused("Did you mean adam")
    for name in ("sgd", "adamw"):
        start_training(dataset, tmp_path, optimizer=name, optimizer_args={"moment": 1}).is_refused("moment")
