import re
import sys
from dataclasses import asdict, dataclass, field, fields

import pytest
import torch
from helpers import ROOT, Process, run, saved

import prepare
import train
from configurator import build, check, configure, read_arguments
from parts.assembly import build_model, with_variant_settings
from parts.errors import UserError


@pytest.fixture
def command_line(monkeypatch):
    return lambda *arguments: monkeypatch.setattr(sys, "argv", ["script.py", *map(str, arguments)])


@pytest.mark.parametrize(
    ("arguments", "key", "expected"),
    [
        (["--out_dir=1+1="], "out_dir", "1+1="),
        (["--out_dir=123"], "out_dir", "123"),
        (["--out_dir", "-"], "out_dir", "-"),
        (["--dropout=0"], "dropout", 0.0),
        (["--compile=false"], "compile", False),
        (["--compile", "auto"], "compile", "auto"),
        (["--max_iters=1e4"], "lr_decay_iters", 10000),
        (["--batch_size", "8"], "batch_size", 8),
        (["--batch-size=8"], "batch_size", 8),
        (["--resume"], "resume", True),
        (["--resume", ROOT / "config/42M.py"], "n_embd", 512),
        (["--n_embd=64", "config/42M.py"], "n_embd", 512),
        (["config/42M.py", "--n_embd=96"], "mlp_hidden", 256),
        (["--dataset={'a': 1}"], "dataset", {"a": 1}),
        (["--dataset=123"], "dataset", "123"),
        (["--variants=['a', 'b']"], "variants", ["a", "b"]),
    ],
)
def test_ways_to_write_a_setting(command_line, arguments, key, expected):
    command_line(*arguments)
    value = getattr(configure(train.Settings), key)
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--n_layers=2", "Did you mean n_layer?"),
        ("--max_iters=1.5", "max_iters must be a whole number"),
        ("--learning_rate=nan", "learning_rate must be a number"),
        ("--batch_size=-1", "batch_size must be"),
        ("--batch_size", "batch_size must be"),
        ("--dtype=int4", "float32 or bfloat16"),
        ("--n_head=5", "multiple of n_head"),
        ("--n_kv_head=3", "multiple of n_kv_head"),
        ("n_layer=2", "--key=value"),
    ],
)
def test_mistakes_are_named(command_line, argument, message):
    command_line(argument)
    with pytest.raises(UserError, match=re.escape(message)):
        configure(train.Settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_layre = 2", "Did you mean n_layer"),
        ("seed = 1\nseed = 1 / 0", "line 2: ZeroDivision"),
        ("\n\nseed = = 1", "line 3"),
    ],
)
def test_mistakes_in_a_config_file(command_line, tmp_path, text, message):
    (tmp_path / "mine.py").write_text(text)
    command_line(tmp_path / "mine.py")
    with pytest.raises(UserError, match=message):
        configure(train.Settings)


def test_an_unquoted_glob_is_neither_run_nor_dropped(command_line):
    command_line("--input", ROOT / "model.py", ROOT / "train.py")
    with pytest.raises(UserError, match="glob in quotes"):
        configure(prepare.Settings)


def test_a_config_file_may_have_helpers(command_line, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os.path\nfrom math import pi\n_n = 2\ndef twice(x): return 2 * x\nseed = twice(_n) + int(pi)"
    )
    command_line(tmp_path / "mine.py")
    assert configure(train.Settings).seed == 7


@pytest.mark.parametrize("script", ["prepare", "train", "sample", "evaluate", "export", "plot"])
def test_help_explains_every_key(script):
    text = run(f"{script}.py", "--help").out
    for entry in fields(__import__(script).Settings):
        assert re.search(rf"^  --{entry.name}=\S+ +\S+", text, re.MULTILINE), entry.name
    assert ("With --variants=moe:\n  --moe_experts=6" in text) == (script == "train")
    most_used = text.partition("Most used:\n")[2].partition("\n\n")[0]
    assert 2 <= most_used.count("  --") <= 6 and len(re.findall("^  --", text, re.MULTILINE)) == len(
        set(re.findall(r"^  --\w+", text, re.MULTILINE))
    )


def test_a_missing_dataset_comes_with_its_command():
    Process("train.py", "config/42M.py").is_refused("python prepare.py config/data/tinystories.py")
    Process("train.py", dataset="mine").is_refused("python prepare.py --input=", "--out_dir=data/mine")


def preset(command_line, name, **more):
    command_line(f"config/{name}.py")
    given = read_arguments(train.Settings)
    cfg = build(with_variant_settings(train.Settings, given.get("variants", "")), given | more)
    with torch.device("meta"):
        return cfg, build_model(asdict(cfg))


@pytest.mark.parametrize("name", [path.stem for path in sorted((ROOT / "config").glob("*.py"))])
def test_every_preset_builds_and_runs(command_line, name):
    cfg, model = preset(command_line, name, vocab_size={"260K": 512, "124M": 50257}.get(name, 32000), n_source=3)
    tokens = torch.zeros(1, cfg.block_size, dtype=torch.long, device="meta")
    assert model(tokens, tokens).objective.requires_grad and cfg.warmup_iters < cfg.max_iters
    if size := re.fullmatch(r"(\d+)([KMB]).*", name):
        named = int(size[1]) * {"K": 1e3, "M": 1e6, "B": 1.07e9}[size[2]]
        assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(named, rel=0.02)


@pytest.mark.parametrize("path", sorted((ROOT / "config" / "data").glob("*.py")), ids=lambda path: path.stem)
def test_every_data_preset_is_valid_and_lands_under_its_name(command_line, path):
    command_line(path)
    assert configure(prepare.Settings).out_dir == f"data/{path.stem}"


def test_the_42M_recipe(command_line):
    cfg, model = preset(command_line, "42M", vocab_size=32000)
    pinned = {"dataset": "tinystories", "n_embd": 512, "n_layer": 8, "n_head": 8, "n_kv_head": 8, "mlp_hidden": 1376}
    pinned |= {"block_size": 256, "tie_embeddings": True, "batch_size": 32, "gradient_accumulation_steps": 16}
    pinned |= {"max_iters": 100_000, "warmup_iters": 1000, "learning_rate": 5e-4, "min_lr": 0, "schedule": "cosine"}
    pinned |= {"lr_decay_iters": 100_000, "optimizer": "adamw", "beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1}
    pinned |= {"grad_clip": 1, "eval_iters": 100, "eval_interval": 2000, "patience": 15, "variants": "", "dropout": 0}
    assert {key: getattr(cfg, key) for key in pinned} == pinned
    assert sum(weight.numel() for weight in model.parameters()) == 41_689_600


@dataclass
class Mine:
    shift: float = 0.0
    cap: float | None = 30.0
    layers: tuple[int, ...] = ()
    names: list[str] = field(default_factory=list)
    untyped: list = field(default_factory=list)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--shift=-2.5"], -2.5),
        (["--shift", "-1"], -1.0),
        (["--cap=None"], None),
        (["--cap=-3"], -3.0),
        (["--layers=3"], (3,)),
        (["--layers=1,-2"], (1, -2)),
        (["--names=a"], ["a"]),
        (["--names=a/b,7"], ["a/b", "7"]),
        (["--untyped=0.5"], [0.5]),
    ],
)
def test_a_new_setting_may_be_negative_optional_or_a_list(command_line, arguments, expected):
    command_line(*arguments)
    assert repr(getattr(configure(Mine), arguments[0][2:].partition("=")[0])) == repr(expected)


@pytest.mark.parametrize("script", ["prepare", "train", "sample", "evaluate"])
def test_the_scripts_own_numbers_refuse_negatives(script):
    schema = __import__(script).Settings
    if script == "train":
        schema = with_variant_settings(schema, "hrm,jepa,latent,moe,mtp")
    numbers = [entry.name for entry in fields(schema) if type(entry.default) in (int, float)]
    for key in numbers:
        with pytest.raises(UserError, match="0 or more"):
            check(schema, {key: -1})
    assert numbers


def test_a_flag_that_a_later_config_file_overrides_gets_a_note(command_line, capsys):
    command_line("--n_embd=64", "--n_layer=8", "--seed=1", "config/42M.py", "--n_head=4")
    configure(train.Settings)
    assert capsys.readouterr().err.splitlines() == [
        "--n_embd is overridden by config/42M.py, which sets 512. Put flags after config files."
    ]


def test_a_setting_that_a_config_file_imports_counts(dataset, tmp_path):
    (tmp_path / "half.py").write_text("from config.demo import learning_rate, beta1\nlearning_rate /= 2\n")
    run("train.py", tmp_path / "half.py", dataset=dataset, out_dir=tmp_path / "run", max_iters=1, eval_iters=1)
    settings = saved(tmp_path / "run")["settings"]
    assert (settings["learning_rate"], settings["beta1"]) == (0.015, 0.6)


def test_a_min_lr_above_the_learning_rate_is_refused(trained, tmp_path):
    process = Process("train.py", trained / "config.py", learning_rate=1e-5, out_dir=tmp_path)
    process.is_refused("min_lr (0.001) is above learning_rate (1e-05)", "--min_lr=auto")
