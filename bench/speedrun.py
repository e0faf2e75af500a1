"""config/speedrun.py beside config/race_stories.py in fp32; with --ablate, also without each of its changes in turn."""

import statistics
import tempfile
from dataclasses import dataclass, field

from bench.running import bits_per_byte, metrics, print_row, require_text, run
from configurator import Count, configure
from parts.errors import note, run_script

_ABLATIONS: dict[str, dict[str, object]] = {
    "speedrun, 0.8 of the steps": {"max_iters": 464},  # shows what a loss is worth in time
    "no n-grams": {"ngram_rows": 0},
    "no value embeddings": {"value_embeddings": False},
    "no recall": {"recall": False},
    "no look-back": {"look_back": False},
    "no copying": {"copying": False},
    "the whole softmax": {"sampled_softmax": 0},
    "no muon_split": {"muon_split": False},
}


@dataclass
class Settings:
    input: str = ""  # the training text
    val_input: str = ""  # the validation text
    seeds: list[Count] = field(default_factory=lambda: [0, 1, 2])  # each recipe runs with each, in turn
    ablate: bool = False  # also leave out each change in turn


def _quiet_speed(out_dir: str) -> float:
    """Tokens/s in the fastest tenth of the run, which shows a step's cost better than a noisy machine's total does."""
    return statistics.quantiles([line["tokens_per_s"] for line in metrics(out_dir)], n=10)[-1]


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input, cfg.val_input)
    recipes: dict[str, tuple[str, dict[str, object]]] = {
        "the race's recipe": ("race_stories", {}),
        "speedrun": ("speedrun", {}),
    }
    if cfg.ablate:
        recipes |= {name: ("speedrun", settings) for name, settings in _ABLATIONS.items()}
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in recipes}
    with tempfile.TemporaryDirectory() as folder:
        for preset in {preset for preset, _ in recipes.values()}:
            texts = {"input": cfg.input, "val_input": cfg.val_input}
            run("prepare.py", f"config/data/{preset}.py", **texts, out_dir=f"{folder}/{preset}")
        for seed in cfg.seeds:
            for name, (preset, settings) in recipes.items():
                out_dir = f"{folder}/{name} {seed}"
                common = {"dataset": f"{folder}/{preset}", "out_dir": out_dir, "dtype": "float32", "device": "cpu"}
                _, seconds = run("train.py", f"config/{preset}.py", **common, **settings, seed=seed, log_interval=10)
                bits, speed = bits_per_byte(out_dir, cfg.val_input), _quiet_speed(out_dir)
                results[name].append((bits, seconds, speed))
                note(f"{name}, seed {seed}: {bits:.4f} bits a byte in {seconds:.1f} s, at {speed:,.0f} tokens/s")
    print_row("recipe", "bits per byte", "spread", "seconds", "tokens/s when quiet", header=True)
    for name, runs in results.items():
        scores, times, speeds = zip(*runs, strict=True)
        mean, spread = statistics.mean(scores), max(scores) - min(scores)
        print_row(name, f"{mean:.4f}", f"{spread:.4f}", f"{statistics.median(times):.1f}", f"{max(speeds):,.0f}")


if __name__ == "__main__":
    run_script(main)
