"""A race: the peers' recipe trained to its end, against config/race_NAME.py. The clock is the whole process.

python -m bench.race --race=shakespeare --input=train.txt --val_input=val.txt
"""

import json
import tempfile
from dataclasses import dataclass
from typing import Any, Literal

from bench.running import print_row, require_text, run
from configurator import Count, configure
from parts.errors import run_script

_RECIPES: dict[str, dict[str, Any]] = {  # both on 4 layers of width 128
    "shakespeare": {"family": "gpt2", "batch_size": 12, "block_size": 64, "max_iters": 2000}
    | {"learning_rate": 1e-3, "min_lr": 1e-4, "beta2": 0.99},
    "stories": {"family": "llama", "batch_size": 16, "block_size": 128, "max_iters": 1400, "learning_rate": 3e-3},
}


@dataclass
class Settings:
    race: Literal["shakespeare", "stories"] = "shakespeare"  # which
    input: str = ""  # the training text
    val_input: str = ""  # the validation text
    seeds: Count = 3  # runs of wrenlm for each dtype
    dtypes: str = "auto,float32"  # wrenlm's; the baseline is always float32, as the peers are on a CPU


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input, cfg.val_input)
    measure, texts = (
        "loss" if cfg.race == "shakespeare" else "bits_per_byte",
        {"input": cfg.input, "val_input": cfg.val_input},
    )
    with tempfile.TemporaryDirectory() as folder:
        data_config = "config/data/shakespeare_char.py" if cfg.race == "shakespeare" else "config/data/race_stories.py"
        run("prepare.py", data_config, **texts, out_dir=f"{folder}/data")
        output, seconds = run("bench.baseline", dataset=f"{folder}/data", **_RECIPES[cfg.race])
        baseline = json.loads(output)
        baseline_seconds = seconds - baseline["import_seconds"]  # the peers do not import transformers
        print_row("trainer", measure, "seconds", "sooner", header=True)
        print_row(
            f"transformers {_RECIPES[cfg.race]['family']}", f"{baseline[measure]:.4f}", f"{baseline_seconds:.1f}", ""
        )

        def contest(name: str, *configs: str, **settings: object) -> None:
            _, seconds = run("train.py", *configs, **settings, out_dir=f"{folder}/{name}", device="cpu")
            score = json.loads(run("evaluate.py", ckpt=f"{folder}/{name}", input=cfg.val_input, json=True)[0])[measure]
            verdict = f"{baseline_seconds / seconds:.1f}x" if score <= baseline[measure] else "did not reach it"
            print_row(f"wrenlm, {name}", f"{score:.4f}", f"{seconds:.1f}", verdict)

        for dtype in cfg.dtypes.split(","):
            for seed in range(cfg.seeds):
                preset = f"config/race_{cfg.race}.py"
                contest(f"{dtype}, seed {seed}", preset, dataset=f"{folder}/data", seed=seed, dtype=dtype)
        same = (
            {"min_lr": 0} | _RECIPES[cfg.race] | {"dataset": f"{folder}/data", "dtype": "float32", "eval_interval": 0}
        )
        same["variants"] = "classic" if same.pop("family") == "gpt2" else ""
        contest("the baseline's model and recipe", **same)


if __name__ == "__main__":
    run_script(main)
