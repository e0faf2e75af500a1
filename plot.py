"""Compare runs: print a table of them, and draw their loss, learning rate, gradient norm and throughput.

python plot.py RUN [RUN ...] [--x=tokens] [--y=accuracy] [--out=plot.png]
"""

import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from configurator import configure
from parts.comparing import Curve, LoggedRun, group_by_seed, group_name, read_runs, table
from parts.errors import UserError, import_extra, note, run_script, suggest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_X_KEYS = {"steps": "step", "tokens": "tokens", "time": "seconds"}
_SMALL_PANELS = {"lr": "learning rate", "grad_norm": "gradient norm", "tokens_per_s": "tokens a second"}
_LINE = {"linewidth": 1.3, "marker": ".", "markevery": [-1]}  # the dot shows where a run has got to
_CIRCLES = {"linewidth": 1, "linestyle": "--", "marker": "o", "markersize": 5, "markerfacecolor": "white"}
_FORMATS = ("png", "svg", "pdf", "eps", "jpg", "jpeg", "tif", "tiff", "webp")


@dataclass
class Settings:
    runs: list[str] = field(default_factory=list)  # run folders, given as bare arguments
    x: Literal["steps", "tokens", "time"] = "steps"  # the horizontal axis
    y: str = "loss"  # any logged metric; bits_per_byte compares runs with different tokenizers
    out: str = "plot.png"  # the picture to write, in the format of its ending: .png, .svg, .pdf, .jpg


def _metric_names(y: str) -> tuple[str, str]:
    """The names in the log of a metric's training and validation curves."""
    if y.startswith("val_"):
        return "", y
    return "train_bits_per_byte" if y == "bits_per_byte" else y, f"val_{y}"


def _check_logged(runs: list[LoggedRun], y: str) -> None:
    lacking = [run.name for run in runs if not run.curves.keys() & _metric_names(y)]
    if len(lacking) == len(runs) and y not in ("loss", "bits_per_byte"):  # which a young run has yet to log
        logged = sorted({metric for run in runs for metric in run.last})
        raise UserError(f"no run has logged {y}.{suggest(y, logged)} --y takes one of: {', '.join(logged)}")
    if lacking:
        note(f"no {y} to draw for {', '.join(lacking)}")
    if y == "loss" and len({run.settings["vocab_size"] for run in runs if "vocab_size" in run.settings}) > 1:
        note("these runs have different tokenizers, so their losses do not compare; --y=bits_per_byte does")


def _draw_curves(axes: "Axes", curves: list[np.ndarray], colour: str, style: dict) -> None:
    """One curve as it is. Several as their mean, in a band from the lowest to the highest, as far as all have got."""
    if len(curves) == 1:
        axes.plot(*curves[0], color=colour, **style)
    elif curves:
        x = min((curve[0] for curve in curves), key=max)
        y = np.array([np.interp(x, *curve) for curve in curves])  # (runs, points)
        axes.plot(x, y.mean(0), color=colour, **style)
        axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.2, linewidth=0)
        for curve in curves:  # a run that got further goes on as a dotted line
            axes.plot(*curve[:, curve[0] >= x[-1]], color=colour, linestyle=":", linewidth=0.8)


def _draw_group(panels: "dict[str, Axes]", group: list[LoggedRun], y: str, colour: str, is_crowded: bool) -> None:
    def curves_of(key: str) -> list[Curve]:
        return [run.curves[key] for run in group if key in run.curves]

    training, validation = map(curves_of, _metric_names(y))
    if len(training) == 1 and not is_crowded:
        panels["main"].plot(*training[0].points, color=colour, alpha=0.15, linewidth=0.8)
    _draw_curves(panels["main"], [curve.smoothed for curve in training], colour, _LINE)
    _draw_curves(panels["main"], [curve.points for curve in validation], colour, _CIRCLES)
    for key in _SMALL_PANELS:
        _draw_curves(panels[key], [curve.points for curve in curves_of(key)], colour, {"linewidth": 1})


def _leave_out_the_first_fall(axes: "Axes", runs: list[LoggedRun], y: str) -> None:
    """The first steps of a loss would flatten everything else."""
    training, validation = _metric_names(y)
    settled: list[float] = []
    for run in runs:
        if training in run.curves:
            values = run.curves[training].smoothed[1]
            settled.extend(values[len(values) // 25 :])
        if validation in run.curves:
            settled.extend(run.curves[validation].points[1])
    if len(set(settled)) > 1:
        low, high = min(settled), max(settled)
        axes.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))


def _label_panels(panels: "dict[str, Axes]", runs: list[LoggedRun], cfg: Settings) -> None:
    from matplotlib.ticker import EngFormatter

    title = "bits per byte" if cfg.y == "bits_per_byte" else cfg.y
    if all(any(key in run.curves for run in runs) for key in _metric_names(cfg.y)):
        title += " (lines: training, circles: validation)"
    for key, text in {"main": title, **_SMALL_PANELS}.items():
        panels[key].set_title(text, loc="left", fontsize=10, fontweight="bold", parse_math=False)
        panels[key].grid(alpha=0.25)
        panels[key].spines[["top", "right"]].set_visible(False)
    for key in _SMALL_PANELS:
        panels[key].set_ylim(0, 1.1 * panels[key].get_ylim()[1])
    if cfg.x != "time":  # where half a second would read as 500m
        panels["main"].xaxis.set_major_formatter(EngFormatter(sep=""))
    panels["tokens_per_s"].yaxis.set_major_formatter(EngFormatter(sep=""))
    for key in ("main", "tokens_per_s"):
        panels[key].set_xlabel("seconds" if cfg.x == "time" else cfg.x)


def _add_legend(figure: "Figure", names: list[str], colours: list[str]) -> None:
    """Below the panels, where it hides no curve. The figure grows to make room for it."""
    from matplotlib.lines import Line2D

    lines = [Line2D([], [], color=colour, linewidth=3) for colour in colours]
    columns = max(1, 100 // (max(map(len, names)) + 6))
    legend = figure.legend(lines, ["run"] * len(names), loc="outside lower center", ncols=columns, frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        # Set afterwards, because matplotlib drops a label that starts with _ and reads $...$ as a formula.
        text.set(text=textwrap.fill(name, 100), parse_math=False)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def _colours(count: int) -> list[str]:
    """A different one for each group: the usual ten, then their pale twins, or for still more a rainbow."""
    from matplotlib import colormaps, colors

    pairs = colormaps["tab20"](range(20))
    palette = [*pairs[::2], *pairs[1::2]] if count <= 20 else colormaps["turbo"](np.linspace(0, 1, count))
    return [colors.to_hex(colour) for colour in palette[:count]]


def main() -> None:
    cfg = configure(Settings, positional="runs")
    out = Path(cfg.out).expanduser()
    file_format = out.suffix[1:].lower() or "png"
    if file_format not in _FORMATS:
        raise UserError(f"--out must end in one of .{', .'.join(_FORMATS)}, and {out.name} does not.")
    runs = read_runs(cfg.runs or ["out/stdlib"], _X_KEYS[cfg.x], {*_metric_names(cfg.y), *_SMALL_PANELS})
    _check_logged(runs, cfg.y)
    groups = group_by_seed(runs)
    print(table(groups), end="\n\n", flush=True)

    figure = import_extra("matplotlib.figure", "plot.py").Figure(figsize=(11, 5.6), dpi=110, layout="constrained")
    panels = figure.subplot_mosaic([["main", key] for key in _SMALL_PANELS], width_ratios=[1.8, 1], sharex=True)
    colours = _colours(len(groups))
    for group, colour in zip(groups, colours, strict=True):
        _draw_group(panels, group, cfg.y, colour, is_crowded=len(groups) > 4)
    if cfg.y in ("loss", "bits_per_byte"):
        _leave_out_the_first_fall(panels["main"], runs, cfg.y)
    _label_panels(panels, runs, cfg)
    _add_legend(figure, [group_name(group) for group in groups], colours)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, format=file_format)
    print(cfg.out)


if __name__ == "__main__":
    run_script(main)
