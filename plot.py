"""Draw the loss, learning rate, gradient norm and throughput of one or more runs into one PNG.

python plot.py RUN [RUN ...] [--x=tokens] [--out=plot.png]
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from configurator import configure
from parts.errors import UserError, import_extra, run_script

_X_KEYS = {"steps": "step", "tokens": "tokens", "time": "seconds"}
_SMALL_PANELS = {"lr": "learning rate", "grad_norm": "gradient norm", "tokens_per_s": "tokens a second"}


@dataclass
class Settings:
    runs: list = field(default_factory=list)  # run folders, given as bare arguments
    x: Literal["steps", "tokens", "time"] = "steps"  # the horizontal axis
    y: Literal["loss", "bits_per_byte"] = "loss"  # bits per byte compares runs with different tokenizers
    out: str = "plot.png"  # the picture to write


def _read_metrics(run: Path) -> list[dict[str, Any]]:
    path, records = run if run.is_file() else run / "metrics.jsonl", []
    if not path.is_file():
        raise UserError(f"there is no {path}. Name the out_dir of a run.")
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):  # a line that is still being written
            records.append(json.loads(line))
    if not records:
        raise UserError(f"{path} has no logged step yet.")
    return records


def _series(records: list[dict[str, Any]], x: str, y: str) -> np.ndarray:  # (2, points)
    return np.array([(r[x], r[y]) for r in records if r.get(x) is not None and r.get(y) is not None]).reshape(-1, 2).T


def _smoothed(values: np.ndarray) -> np.ndarray:
    """A centred mean that narrows toward the ends, so that it neither lags nor bends them."""
    index, sums = np.arange(len(values)), np.concatenate([[0], values.cumsum()])
    reach = np.minimum(len(values) // 60, np.minimum(index // 3, index[::-1]))
    return (sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1)


def main() -> None:
    cfg = configure(Settings, positional="runs")
    runs = {str(run): _read_metrics(Path(run)) for run in cfg.runs or ["out/stdlib"]}
    ticker = import_extra("matplotlib.ticker", "plot.py")
    figure = import_extra("matplotlib.figure", "plot.py").Figure(figsize=(11, 5.6), dpi=110, layout="constrained")
    panels = figure.subplot_mosaic([["loss", key] for key in _SMALL_PANELS], width_ratios=[1.8, 1], sharex=True)
    x_key, settled = _X_KEYS[cfg.x], []
    names = [Path(run).resolve().name for run in runs]
    for index, (run, records) in enumerate(runs.items()):
        colour, name = f"C{index}", names[index] if len(set(names)) == len(names) else run
        x, train = _series(records, x_key, "loss" if cfg.y == "loss" else "train_bits_per_byte")
        val_x, val = _series(records, x_key, f"val_{cfg.y}")
        panels["loss"].plot(x, train, color=colour, alpha=0.15, linewidth=0.8)
        panels["loss"].plot(x, _smoothed(train), color=colour, linewidth=1.3, label=f"{name}: training")
        if len(val):
            label = f"{name}: validation, best {val.min():.3f}"
            panels["loss"].plot(val_x, val, "o--", color=colour, markerfacecolor="white", linewidth=1, label=label)
        settled += [*train[len(train) // 25 :], *val]
        for key in _SMALL_PANELS:
            panels[key].plot(*_series(records, x_key, key), color=colour, linewidth=1)
    if len(set(settled)) > 1:  # the first steps' steep fall would flatten everything else
        low, high = min(settled), max(settled)
        panels["loss"].set_ylim(low - 0.05 * (high - low), high + 0.15 * (high - low))
    for key, title in {"loss": cfg.y.replace("_", " "), **_SMALL_PANELS}.items():
        panels[key].set_title(title, loc="left", fontsize=10, fontweight="bold")
        panels[key].grid(alpha=0.25)
        panels[key].spines[["top", "right"]].set_visible(False)
        panels[key].xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        if key != "loss":
            panels[key].set_ylim(0, 1.1 * panels[key].get_ylim()[1])
    panels["tokens_per_s"].yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    for key in ("loss", "tokens_per_s"):
        panels[key].set_xlabel("seconds" if cfg.x == "time" else cfg.x)
    panels["loss"].legend(frameon=False, loc="upper right")
    Path(cfg.out).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(cfg.out, format="svg" if cfg.out.endswith(".svg") else "png")
    print(cfg.out)


if __name__ == "__main__":
    run_script(main)
