"""--budget_minutes beside config/race_stories.py, stretched to take as long. The clock is the whole process."""

import runpy
import tempfile
from dataclasses import dataclass, field

from bench.running import ROOT, bits_per_byte, metrics, print_row, require_text, run
from configurator import Values, configure
from parts.errors import run_script
from parts.training.budget import CHOICES


@dataclass
class Settings:
    input: str = ""  # the training text
    val_input: str = ""  # the validation text
    minutes: list[float] = field(default_factory=lambda: [1.0, 3.0])  # the budgets
    speedrun: bool = True  # also try the budget with --variants=speedrun
    sweep: bool = False  # also try the budget with each of 12 choices overruled


def _race_without_its_steps() -> Values:
    preset = runpy.run_path(str(ROOT / "config/race_stories.py"))
    settings = {key: value for key, value in preset.items() if key in (*CHOICES, "qk_norm") and key != "max_iters"}
    return settings | {"gradient_accumulation_steps": 1, "dropout": 0, "muon_split": False}


def _overruled(chosen: Values) -> list[Values]:
    """Each changes one choice. The width stays, unless it is that choice, and the budget fits the rest around it."""
    changes: list[Values] = [{"n_embd": 16 * round(chosen["n_embd"] * factor / 16)} for factor in (2 / 3, 4 / 3)]
    changes += [{"n_layer": chosen["n_layer"] + 1}, {"tie_embeddings": not chosen["tie_embeddings"]}]
    for key in ("block_size", "batch_size", "learning_rate", "muon_lr"):
        changes += [{key: type(chosen[key])(chosen[key] * factor)} for factor in (0.5, 2)]
    return changes


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input, cfg.val_input)
    with tempfile.TemporaryDirectory() as folder:
        run("prepare.py", input=cfg.input, val_input=cfg.val_input, vocab_size=4096, out_dir=f"{folder}/data")
        print_row("minutes", "recipe", "seconds", "tokens", "bits per byte", header=True)

        def contest(minutes: float, name: str, settings: Values) -> dict[str, float]:
            out_dir = f"{folder}/{minutes} {name}"
            _, seconds = run("train.py", dataset=f"{folder}/data", out_dir=out_dir, **settings)
            last, bits = metrics(out_dir)[-1], bits_per_byte(out_dir, cfg.val_input)
            print_row(f"{minutes:g}", name, f"{seconds:.0f}", f"{last['tokens']:,}", f"{bits:.4f}")
            return last | {"start_up": seconds - last["seconds"]}

        for minutes in cfg.minutes:
            # On a noisy machine no fixed number of steps takes the right time, so a budget sets the race's too.
            race, with_time_for_timing = _race_without_its_steps(), 1.01 * minutes + 0.01
            last = contest(minutes, "the race's", race | {"budget_minutes": with_time_for_timing})
            if last["seconds"] < 0.6 * 60 * minutes:  # little text, on which a budget ends early
                steps = round(last["step"] * (60 * minutes - last["start_up"]) / last["seconds"])
                contest(minutes, "the race's, for the whole time", race | {"max_iters": steps})
            contest(minutes, "budget", {"budget_minutes": minutes})
            if cfg.speedrun:
                contest(minutes, "budget, speedrun", {"budget_minutes": minutes, "variants": "speedrun"})
            if cfg.sweep:
                chosen = runpy.run_path(f"{folder}/{minutes} budget/config.py")
                for change in _overruled(chosen):
                    name = " ".join(f"{key}={value}, not {chosen[key]}" for key, value in change.items())
                    contest(minutes, name, {"budget_minutes": minutes, "n_embd": chosen["n_embd"]} | change)


if __name__ == "__main__":
    run_script(main)
