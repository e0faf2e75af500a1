"""What a researcher edits in a fork is what trains, is evaluated and is sampled; and a run knows its code."""

import importlib.util
import json
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    Process,
    assert_same_run,
    column,
    fork_with,
    metrics,
    open_data,
    run,
    saved,
    snapshot,
    start_training,
    train,
)

from parts.assembly import build_model
from parts.sampling import Sampler, Sampling
from train import Settings

LOGITS = "        return logits\n"
EDITS = {
    "soft cap": [(LOGITS, "        return 2 * (logits / 2).tanh()\n")],
    "attention's scale": [("enable_gqa=True", "enable_gqa=True, scale=1.0")],
    "head bias": [("config.vocab_size, config.init_std)", "config.vocab_size, config.init_std, bias=True)")],
    "relu squared": [("F.silu(gate) * up", "F.relu(gate) ** 2 * up")],
    "residual scale": [
        (
            "        self.mlp: nn.Module =",
            "        self.scale = nn.Parameter(torch.full((1,), 3.0))\n        self.mlp =",
        ),
        ("x + self.dropout(self.mlp(", "x + self.scale * self.dropout(self.mlp("),
    ],
}


@pytest.fixture(scope="module")
def stock(dataset, tmp_path_factory):
    train(dataset, out_dir := tmp_path_factory.mktemp("stock"), eval_iters=0)
    return out_dir


def textbook_training(fork, out_dir):
    """The fork's model, trained by the plainest loop, which checks each logged loss and gradient norm on its way."""
    spec = importlib.util.spec_from_file_location("model", fork / "model.py")
    spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
    cfg = Settings(**saved(out_dir)["settings"])
    data = open_data(**saved(out_dir)["settings"])
    torch.manual_seed(cfg.seed)
    model = edited.Transformer(edited.ModelConfig(**{e.name: getattr(cfg, e.name) for e in fields(edited.ModelConfig)}))
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, line in enumerate(metrics(out_dir)):
        (batch,) = data.read_step(step)
        optimizer.zero_grad()
        loss = F.cross_entropy(model.logits(batch.tokens).mT, batch.targets)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-4)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
    torch.testing.assert_close(saved(out_dir)["model"], model.state_dict(), atol=5e-4, rtol=0)
    model.load_state_dict(saved(out_dir)["model"])
    return model.eval(), data


@pytest.mark.parametrize(
    ("names", "compiled"),
    [(["soft cap"], False), (list(EDITS), False), pytest.param(list(EDITS), True, marks=pytest.mark.slow)],
    ids=["soft cap", "all", "all, compiled"],
)
def test_an_edit_reaches_training_evaluation_and_sampling(dataset, stock, tmp_path, names, compiled):
    fork, out_dir = fork_with(tmp_path, [edit for name in names for edit in EDITS[name]]), tmp_path / "run"
    train(dataset, out_dir, root=fork, eval_iters=0, compile=compiled)
    assert abs(column(out_dir, "val_loss")[-1] - column(stock, "val_loss")[-1]) > 2e-3
    model, data = textbook_training(fork, out_dir)

    val = data.sources[0].val
    ids = torch.from_numpy(val.read(torch.zeros(1).long().numpy(), val.targets + 1))[0]
    with torch.no_grad():
        loss = F.cross_entropy(torch.cat([model.logits(row[None])[0] for row in ids[:-1].split(16)]), ids[1:]).item()
    assert column(out_dir, "val_loss")[-1] == pytest.approx(loss, rel=1e-5)
    for int8, tolerance in ((False, 1e-4), (True, 5e-3)):
        process = run("evaluate.py", "--json", root=fork, ckpt=out_dir / "latest.pt", int8=int8)
        assert json.loads(process.out)["loss"] == pytest.approx(loss, abs=tolerance)

    tokens, sampler = torch.ones(1, 1, dtype=torch.long), Sampler(Sampling(), 1, data.tokenizer.vocab_size, seed=1337)
    for _ in range(15):
        tokens = torch.cat([tokens, sampler.draw(model.logits(tokens)[:, -1].detach())], dim=1)
    sample = run("sample.py", root=fork, ckpt=out_dir / "latest.pt", max_new_tokens=15).out
    text = data.tokenizer.decode([*tokens[0, 1:].tolist(), 1][: [*tokens[0, 1:].tolist(), 1].index(1)])
    assert sample == text + "\n"


@pytest.mark.parametrize(
    "edit",
    [
        ("return self.to_logits(self.hidden_states(Context(tokens, cache=cache)))", "{}.clamp(-30, 30)"),
        ('labels.flatten(), reduction="none"', "{}, label_smoothing=0.1"),
    ],
    ids=["a clamp in logits() alone", "smoothing in the reported loss"],
)
def test_training_stops_if_its_loss_is_not_the_cross_entropy_of_the_logits(dataset, tmp_path, edit):
    fork = fork_with(tmp_path, [(edit[0], edit[1].format(edit[0]))])
    start_training(dataset, tmp_path / "run", root=fork).is_refused("not the cross-entropy", "to_logits")


def test_a_weight_that_gets_no_gradient_is_named(dataset, tmp_path):
    fork = fork_with(tmp_path, EDITS["residual scale"][:1])
    assert "do not train: blocks.0.scale, blocks.1.scale" in train(dataset, tmp_path / "run", root=fork).err


def test_other_code_stops_every_use_of_a_run_but_other_comments_or_rounding_do_not(dataset, stock, tmp_path):
    same = fork_with(tmp_path / "same", [("F.silu(gate) * up", "gate * up * gate.sigmoid()  # spelt out")])
    run("evaluate.py", root=same, ckpt=stock)
    changed, out_dir = fork_with(tmp_path, [("F.silu(gate)", "F.tanh(gate)")]), shutil.copytree(stock, tmp_path / "run")
    before = snapshot(out_dir)
    start_training(dataset, out_dir, root=changed, eval_iters=0).is_refused("the model has changed")  # not "finished"
    for script, settings in [
        ("sample.py", {"ckpt": out_dir}),
        ("evaluate.py", {"ckpt": out_dir}),
        ("train.py", {"init_from": out_dir, "dataset": dataset, "out_dir": tmp_path / "tuned", "max_iters": 1}),
        ("train.py", {"resume": True, "out_dir": out_dir, "max_iters": 13}),
    ]:
        Process(script, root=changed, **settings).is_refused("the model has changed", "--allow_changed_model")
        assert snapshot(out_dir) == before
        run(script, "--allow_changed_model", root=changed, **settings)
    assert saved(out_dir, "best.pt")["step"] == 13 and saved(out_dir / "set_aside" / "1", "best.pt")["step"] == 12
    for step, root in ((0, ROOT), (12, changed)):
        assert (out_dir / "code" / f"{step:08d}" / "model.py").read_text() == (root / "model.py").read_text()
    alone = [sys.executable, "-c", f"import model; model.Transformer.load({str(stock / 'best.pt')!r})"]
    assert "ValueError: this model.py" in subprocess.run(alone, cwd=changed, capture_output=True, text=True).stderr


@pytest.mark.parametrize(("dtype", "window"), [("float32", 0), ("bfloat16", 0), ("bfloat16", 5)])
def test_an_edit_to_the_call_of_attention_reaches_windows_bf16_and_decoding(dataset, tmp_path, dtype, window):
    """Without attention, no gradient reaches its first weights; and a cached path that missed the edit is refused."""
    fork = fork_with(
        tmp_path,
        [
            (
                "F.scaled_dot_product_attention(queries, keys, values,",
                "F.scaled_dot_product_attention(queries, keys, 0 * values,",
            )
        ],
    )
    train(dataset, tmp_path / "run", root=fork, dtype=dtype, window=window, max_iters=2)
    state = saved(tmp_path / "run")["optimizer"]["state"]
    assert state[0]["exp_avg"].any() and not state[1]["exp_avg"].any() and state[1]["exp_avg"].shape == (96, 32)


GATE = ("        self.mlp: nn.Module =", "        self.gate = nn.Parameter(torch.full((1,), {}))\n        self.mlp =")
MIXING = (
    "        x = x + self.dropout(self.attention(",
    "        x = x + self.gate * {}\n        x = x + self.dropout(self.attention(",
)


@pytest.mark.parametrize(
    ("gate", "mixed", "words"),
    [
        (1.0, "x.roll(-1, 1)", "later tokens"),
        (0.0, "x.roll(-1, 1)", "later tokens"),
        (0.0, "F.pad(x, (0, 0, 1, -1))", "with a cache"),
    ],
)
def test_a_layer_that_sees_ahead_or_ignores_the_cache_is_stopped_and_never_saved(dataset, tmp_path, gate, mixed, words):
    fork = fork_with(tmp_path, [(GATE[0], GATE[1].format(gate)), (MIXING[0], MIXING[1].format(mixed))])
    process = start_training(dataset, tmp_path / "run", root=fork).is_refused(words, "--check_causal=False")
    assert not list(tmp_path.glob("run/*.pt")) and "evaluated" not in process.out
    assert ("step 3/" in process.out) == (gate == 0)
    if gate:
        train(dataset, tmp_path / "run", root=fork, check_causal=False, max_iters=1)


FORWARD = "    return net(batch.tokens, batch.targets, batch.sources)"


def test_an_edit_to_forward_batch_reaches_every_pass(dataset, tmp_path):
    """This model refuses any pass with targets that did not come through it."""
    edit = "    batch = batch._replace(tokens=(batch.tokens + torch.randint(2, batch.tokens.shape)) % cfg.vocab_size)\n"
    edit += "    return net(batch.tokens, batch.targets, batch.sources + 7)"
    fork = fork_with(tmp_path, [(FORWARD, edit)], "train.py")
    line = "        ctx = Context(tokens, targets, sources)\n"
    (fork / "model.py").write_text(
        (ROOT / "model.py").read_text().replace(line, f"{line}        assert sources[0] == 7\n")
    )
    run("train.py", root=fork, dataset=dataset, out_dir=tmp_path / "budget", budget_minutes=1, stop_after=2, n_embd=32)
    train(dataset, tmp_path / "two", root=fork, ranks=2, max_iters=2)


def test_the_manuals_teacher_trains_and_is_logged(dataset, stock, tmp_path):
    setting = ("    # Schedule\n", f"    {manual_example('teacher: str')}    # Schedule\n")
    function = ("def autocast(", f"{manual_example('load_teacher')}\n\ndef autocast(")
    fork = fork_with(tmp_path, [setting, function], "train.py")
    shutil.copytree(stock, fork / "out" / "teacher")
    train(dataset, tmp_path / "run", root=fork, cwd=fork, eval_iters=0)
    assert column(tmp_path / "run", "loss")[0] == pytest.approx(column(stock, "loss")[0])
    assert column(tmp_path / "run", "distilled")[-1] < column(tmp_path / "run", "distilled")[0]
    with_others = start_training(dataset, tmp_path / "other", root=fork, cwd=fork, z_loss=0.1, variants="moe")
    with_others.is_refused("left out", "moe_balance", "z_loss")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_term_of_ones_own_is_evaluated_as_the_loss_is(dataset, tmp_path, ranks):
    fork = fork_with(tmp_path, [("        terms = {}\n", '        terms = {"double": 2 * loss}\n')])
    shown = train(dataset, tmp_path / "run", root=fork, ranks=ranks, max_iters=4).out.split("evaluated")[-1]
    for split in ("val", "train"):
        wanted = [2 * loss for loss in column(tmp_path / "run", f"{split}_loss")]
        assert column(tmp_path / "run", f"{split}_double") == pytest.approx(wanted)
    assert "| val_double" in shown and "| double" not in shown


def test_a_run_does_not_go_on_unasked_without_a_setting_that_it_had(dataset, tmp_path):
    fork = fork_with(tmp_path, [("    # Schedule\n", '    mentor: str = ""  # a run\n    # Schedule\n')], "train.py")
    train(dataset, out_dir := tmp_path / "run", root=fork, mentor="out/base", stop_after=6)
    start_training(dataset, out_dir).is_refused("mentor ('out/base', which this code lacks)", "--resume")
    assert "edited since step 0: train.py" in train(dataset, out_dir, resume=True).err


def test_a_metric_of_ones_own_is_a_mean_over_the_processes(dataset, tmp_path):
    line = "            scaler.unscale_(optimizer)\n"
    added = '            metrics["rank"], metrics["gain"] = world.rank, model.norm.weight.mean()\n'
    train(dataset, tmp_path / "run", root=fork_with(tmp_path, [(line, line + added)], "train.py"), ranks=2, max_iters=1)
    assert (column(tmp_path / "run", "rank"), column(tmp_path / "run", "gain")) == ([0.5], [1.0])


COUNTING = """    class Counting(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                group["count"] = group.get("count", 0) + group["stride"]
                group["lr"] /= group["count"]
            super().step()

    return Counting([group | {"stride": numpy.float64(1)} for group in groups], cfg.learning_rate)
"""


def test_an_optimizer_with_a_counter_in_its_groups_resumes_exactly(dataset, tmp_path):
    line = '    if cfg.optimizer == "adamw" and'
    edits = [(line, COUNTING + line), ("import math\n", "import math, numpy\n")]
    fork = fork_with(tmp_path, edits, "train.py")
    for name, stop in (("whole", 0), ("parts", 5), ("parts", 9), ("parts", 0)):
        train(dataset, tmp_path / name, root=fork, stop_after=stop)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_third_group_keeps_its_options_with_muon(dataset, tmp_path):
    line = '    if cfg.optimizer == "adamw" and'
    third = '    groups.append({"params": [groups[0]["params"].pop()], "weight_decay": 0.0, "lr_scale": 0.0})\n'
    train(dataset, tmp_path / "run", root=fork_with(tmp_path, [(line, third + line)], "train.py"), optimizer="muon")
    weights = saved(tmp_path / "run")["model"]
    assert weights["blocks.0.mlp.out.weight"].any() and not weights["blocks.1.mlp.out.weight"].any()  # both began at 0


def test_a_variant_that_only_training_uses_is_not_built_for_sampling(dataset, tmp_path):
    train(dataset, tmp_path / "run", variants="jepa", max_iters=1)
    fork = fork_with(tmp_path, [("= Predictor(config)", "= open('the teacher')")], "variants/jepa.py")
    run("sample.py", root=fork, ckpt=tmp_path / "run", max_new_tokens=2)


def test_a_new_setting_is_one_line_and_code_without_it_refuses_the_run(dataset, tmp_path):
    setting = ("    qk_norm:", "    shift: float = 0.0  # added to the hidden states\n    qk_norm:")
    fork = fork_with(tmp_path, [setting, ("self.head(hidden)", "self.head(hidden + self.config.shift)")])
    train(dataset, out_dir := tmp_path / "run", root=fork, shift=-0.5, stop_after=6)
    assert "from step 4 of 12; that run is unfinished" in run("sample.py", root=fork, ckpt=out_dir).err
    run("train.py", root=fork, init_from=out_dir, dataset=dataset, out_dir=tmp_path / "tuned", max_iters=1)
    assert saved(tmp_path / "tuned")["settings"]["shift"] == -0.5
    as_released = {key: part for key, part in saved(out_dir).items() if key not in ("model_settings", "probe")}
    in_its_order = dict.fromkeys([*saved(out_dir)["model_settings"], "variants"]) | as_released["settings"]
    torch.save(as_released | {"format": 1, "settings": in_its_order}, tmp_path / "released.pt")
    for checkpoint in (out_dir, tmp_path / "released.pt"):
        Process("evaluate.py", ckpt=checkpoint).is_refused("does not know: shift")
    start_training(dataset, out_dir).is_refused("does not know: shift")


def test_the_run_records_its_commit_its_changes_and_its_packages(dataset, tmp_path):
    fork = fork_with(tmp_path, [])
    git = ["git", "-C", fork, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "start"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    with open(fork / "parts" / "devices.py", "a") as file:
        file.write("# not committed\n")
    for stop in (3, 6):
        train(dataset, tmp_path / "run", root=fork, variants="hrm", stop_after=stop)
    (record,) = (tmp_path / "run" / "code").iterdir()
    about = json.loads((record / "about.json").read_text())
    assert about["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert about["torch"] == torch.__version__ and "+# not committed" in (record / "changes.diff").read_text()
    assert (record / "variants" / "hrm.py").read_text() == (fork / "variants" / "hrm.py").read_text()


def test_a_forks_setting_may_have_the_name_of_one_of_nanogpts(dataset, tmp_path):
    fork = fork_with(tmp_path, [("    qk_norm:", "    bias: bool = False  # as in GPT-2\n    qk_norm:")])
    train(dataset, tmp_path / "run", root=fork, bias=True, max_iters=1)
    assert saved(tmp_path / "run")["settings"]["bias"] is True


def textbook_grad_norm(out_dir, weights_of):
    """The first step's gradient norm, for an objective that weights each token's loss by weights_of(targets)."""
    settings = saved(out_dir)["settings"]
    (batch,) = open_data(**settings).read_step(0)
    torch.manual_seed(settings["seed"])
    model = build_model(settings)
    loss = F.cross_entropy(model.logits(batch.tokens).mT, batch.targets, reduction="none")
    (loss * weights_of(batch.targets)).mean().backward()
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()


def test_a_mask_by_position_sees_rows_and_positions_even_with_a_large_vocabulary(tmp_path):
    (tmp_path / "text.txt").write_text("".join(map(chr, range(0x4E00, 0x4E00 + 8192))) * 3, "utf-8")
    run("prepare.py", input=tmp_path / "text.txt", out_dir=tmp_path / "data", tokenizer="char", val_fraction=0.1)
    fork = fork_with(tmp_path, [("objective = loss\n", "objective = loss * (torch.arange(targets.size(1)) >= 16)\n")])
    train(tmp_path / "data", tmp_path / "run", root=fork, block_size=128, batch_size=16, max_iters=1)
    expected = textbook_grad_norm(tmp_path / "run", lambda targets: torch.arange(128) >= 16)
    assert column(tmp_path / "run", "grad_norm") == pytest.approx([expected], rel=1e-4)


def test_a_hook_on_the_heads_gradient_applies_once(dataset, tmp_path):
    line = "        if config.tie_embeddings:\n"
    fork = fork_with(tmp_path, [(line, f"        self.head.weight.register_hook(lambda grad: 0.1 * grad)\n{line}")])
    moments = []
    for name, root in (("stock", ROOT), ("hooked", fork)):
        train(dataset, tmp_path / name, root=root, tie_embeddings=False, grad_clip=0, max_iters=1, batch_size=300)
        state = saved(tmp_path / name)["optimizer"]
        moments.append(state["state"][state["param_groups"][0]["params"][-1]]["exp_avg"])
    torch.testing.assert_close(moments[1], 0.1 * moments[0], atol=1e-9, rtol=1e-4)


def manual_example(words):
    blocks = (ROOT / "docs" / "code.md").read_text().split("```python\n")[1:]
    return next(block.partition("```")[0] for block in blocks if words in block.partition("```")[0])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fork_saves_and_resumes_its_own_state_by_editing_train_py_alone(dataset, tmp_path, ranks):
    create, load, update, store = [line.partition("  #")[0] for line in manual_example("ema = ").splitlines()]
    anchors = {
        "    if run.saved:\n": f"    {create}\n",
        '        optimizer.load_state_dict(saved["optimizer"])\n': f"        {load}\n",
        "            log.record_step(": f"            {update}\n",
        '            "scaler": scaler.state_dict(),\n': f"            {store}\n",
    }
    fork = fork_with(tmp_path, [(anchor, added + anchor) for anchor, added in anchors.items()], "train.py")
    for name, stop in (("whole", 0), ("parts", 5), ("parts", 9), ("parts", 0)):
        train(dataset, tmp_path / name, root=fork, stop_after=stop, ranks=ranks)
    whole, parts = saved(tmp_path / "whole"), saved(tmp_path / "parts")
    torch.testing.assert_close(whole["ema"], parts["ema"], rtol=0, atol=0)
    assert not torch.equal(whole["ema"][0], whole["model"]["embedding.weight"])


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_buffer_that_changes_in_training_is_the_same_on_all_ranks_and_resumes(dataset, tmp_path, fsdp):
    slots = "        self.before_blocks = "
    mixing = "        x = self.dropout(x)\n"
    count = (
        "        x = x + 0.01 * self.seen.sin()\n        if self.training:\n            self.seen += ctx.tokens.sum()\n"
    )
    fork = fork_with(
        tmp_path, [(slots, f'        self.register_buffer("seen", torch.zeros(()))\n{slots}'), (mixing, mixing + count)]
    )
    logged = "            log.record_step("
    same = "            assert len(set(world.gather(model.seen.item()))) == 1\n"
    (fork / "train.py").write_text((ROOT / "train.py").read_text().replace(logged, same + logged))
    for name, stop in (("whole", 0), ("parts", 5), ("parts", 0)):
        train(dataset, tmp_path / name, root=fork, stop_after=stop, ranks=2, fsdp=fsdp)
    assert column(tmp_path / "whole", "loss") == column(tmp_path / "parts", "loss")


def test_a_budget_trains_a_forks_own_optimizer_and_prints_each_default_that_it_overrules(dataset, tmp_path):
    line = '    if cfg.optimizer == "adamw" and'
    lion = '    if cfg.optimizer == "lion":\n        return torch.optim.SGD(groups, cfg.learning_rate)\n'
    fork = fork_with(
        tmp_path, [(line, lion + line), ("weight_decay: Amount = 0.1", "weight_decay: Amount = 0.77")], "train.py"
    )
    said = run("train.py", root=fork, dataset=dataset, out_dir=tmp_path / "run", budget_flops=1e9, optimizer="lion").err
    settings = saved(tmp_path / "run")["settings"]
    assert settings["learning_rate"] == 1e-3 and settings["weight_decay"] != 0.77
    for key in ("weight_decay", "n_layer", "n_embd", "batch_size", "schedule"):
        assert f"--{key}={settings[key]}" in said
