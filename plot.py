"""Compare runs: print a table of them, and draw their curves.

python plot.py RUN [RUN ...] [--x=flops] [--y=loss,accuracy] [--out=plot.png]
"""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from configurator import configure
from extras.comparing import Curve, Group, LoggedRun, group_by_seed, group_name, read_runs, report, tokenizers_differ
from parts.errors import UserError, command, import_optional, note, run_script, suggest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_X_KEYS = {"steps": "step", "tokens": "tokens", "time": "seconds", "flops": "flops"}
# Every run logs these sooner or later, so it is not an error if none has yet.
_STANDARD_METRICS = ("loss", "bits_per_byte", "lr", "grad_norm", "tokens_per_s")
_VALIDATION_STYLE = {"linestyle": "--", "marker": "o", "markersize": 4, "markerfacecolor": "white"}
_FORMATS = ("png", "svg", "pdf", "eps", "jpg", "jpeg", "tif", "tiff", "webp")


@dataclass
class Settings:
    runs: list[str] = field(default_factory=list)  # run folders, given as bare arguments
    x: Literal["steps", "tokens", "time", "flops"] = "steps"  # the horizontal axis; flops makes the axes logarithmic
    y: str = "loss,lr,grad_norm,tokens_per_s"  # any logged metrics, a panel for each; the first is the large one
    out: str = "plot.png"  # the picture to write, in the format of its extension: .png, .svg, .pdf, .jpg


def _log_keys(metric: str) -> tuple[str, str]:
    """The names in the log of a metric's training and validation curves."""
    if metric.startswith("val_"):
        return "", metric
    training = "train_bits_per_byte" if metric == "bits_per_byte" else metric
    return training, f"val_{metric}"


def _in_bits(metric: str) -> str:
    """The name of a loss in bits per byte. Any other metric keeps its name."""
    return re.sub(r"^(train_|val_)?loss\b", r"\1bits_per_byte", metric)


def _check_logged(runs: list[LoggedRun], metric: str) -> None:
    missing = [run.name for run in runs if not run.curves.keys() & _log_keys(metric)]
    if len(missing) == len(runs) and metric not in _STANDARD_METRICS:
        logged = sorted({key for run in runs for key in run.last})
        raise UserError(f"no run has logged {metric}.{suggest(metric, logged)} --y takes: {', '.join(logged)}")
    if missing:
        note(f"no {metric} to draw for {', '.join(missing)}")


def _draw_mean(axes: "Axes", curves: list[Curve], colour: str, alpha: float, style: dict) -> None:
    """Draw the mean of the curves up to the end of the shortest, in a band from the lowest value to the highest."""
    x = min((curve.x for curve in curves), key=max)
    mean = np.mean([np.interp(x, curve.x, curve.mean) for curve in curves], axis=0)
    low = np.min([np.interp(x, curve.x, curve.low) for curve in curves], axis=0)
    high = np.max([np.interp(x, curve.x, curve.high) for curve in curves], axis=0)
    axes.plot(x, mean, color=colour, linewidth=1.2, **style)
    axes.fill_between(x, low, high, color=colour, alpha=alpha, linewidth=0)

    # A longer curve continues as a dotted line.
    for curve in curves:
        beyond = curve.x >= x[-1]
        axes.plot(curve.x[beyond], curve.mean[beyond], ":", color=colour, linewidth=0.8)


def _label_best_runs(axes: "Axes", ends: dict[str, tuple[float, float]]) -> None:
    """Label each run that no other run beats with about as many FLOPs, or fewer."""
    for name, (flops, loss) in ends.items():
        is_beaten = any(other_flops < 1.25 * flops and other_loss < loss for other_flops, other_loss in ends.values())
        if not is_beaten:
            axes.annotate(name, (flops, loss), (0, -16), textcoords="offset points", ha="center", parse_math=False)


def _draw_panel(axes: "Axes", groups: list[Group], colours: list[str], metric: str, by_flops: bool) -> None:
    training, validation = _log_keys(metric)
    ends: dict[str, tuple[float, float]] = {}  # each run's last point
    visible: list[float] = []  # the values that the y axis must cover
    for group, colour in zip(groups, colours, strict=True):
        # The y axis ignores the first 4% of a training curve, whose steep fall would flatten everything else.
        for key, style, ignored_fraction in ((training, {}, 0.04), (validation, _VALIDATION_STYLE, 0)):
            curves = [run.curves[key] for run in group if key in run.curves]
            if curves:
                _draw_mean(axes, curves, colour, min(0.2, 0.6 / len(groups)), style)
            for curve in curves:
                visible.extend(curve.mean[curve.x >= ignored_fraction * curve.x[-1]])

        # A diamond marks the end of each run.
        for run in group:
            main_curve = run.curves.get(validation) or run.curves.get(training)
            if main_curve:
                ends[run.name] = main_curve.x[-1], main_curve.mean[-1]
                axes.plot(*ends[run.name], "D", color=colour, markeredgecolor="black", zorder=3)

    # Scale the axes. A loss against FLOPs is a log-log plot.
    is_loss = "bits_per_byte" in _in_bits(metric)
    if is_loss and len(set(visible)) > 1 and min(visible) > 0:
        margin = (max(visible) / min(visible)) ** 0.08
        axes.set_ylim(min(visible) / margin, max(visible) * margin)
    axes.set_xscale("log" if by_flops else "linear")
    if is_loss and by_flops:
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter="{x:g}")
        _label_best_runs(axes, ends)

    logged = {key for group in groups for run in group for key in run.curves}
    has_both = training in logged and validation in logged
    title = f"{metric} (circles: validation)" if has_both else metric
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold", parse_math=False)
    axes.grid(alpha=0.25, which="both")
    axes.spines[["top", "right"]].set_visible(False)


def _add_legend(figure: "Figure", names: list[str], colours: list[str]) -> None:
    """Put the legend below the panels, where it hides no curve. The figure grows to make room for it."""
    from matplotlib.lines import Line2D

    lines = [Line2D([], [], color=colour, linewidth=3) for colour in colours]
    columns = max(1, 100 // (max(map(len, names)) + 6))
    legend = figure.legend(lines, ["run"] * len(names), loc="outside lower center", ncols=columns, frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        # Labels are set late, because matplotlib drops a label that starts with _ and reads $...$ as a formula.
        text.set(text=textwrap.fill(name, 100), parse_math=False)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def _colours(count: int) -> list[str]:
    """A colour for each group. Up to ten groups get matplotlib's usual colours, and more get a rainbow."""
    from matplotlib import colormaps, colors

    palette = colormaps["tab10"](range(count)) if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count))
    return [colors.to_hex(colour) for colour in palette]


def _make_figure(groups: list[Group], metrics: list[str], x: str) -> "Figure":
    figure_module = import_optional("matplotlib.figure", "plot.py")
    height = max(5.6, 1.5 * (len(metrics) - 1))
    figure = figure_module.Figure(figsize=(11, height), dpi=110, layout="constrained")

    # The first metric gets a large panel on the left. The others are stacked on the right.
    large, *small = metrics
    panels = figure.subplot_mosaic([[large, large, metric] for metric in small] or [[large]], sharex=True)
    colours = _colours(len(groups))
    for metric, axes in panels.items():
        _draw_panel(axes, groups, colours, metric, by_flops=x == "flops")
        axes.tick_params("x", which="minor", labelbottom=metric == large)  # They would overlap on a small panel.
    for metric in (large, metrics[-1]):
        panels[metric].set_xlabel("seconds" if x == "time" else x)
    _add_legend(figure, [group_name(group) for group in groups], colours)
    return figure


def main() -> None:
    cfg = configure(Settings, positional="runs")
    out = Path(cfg.out).expanduser()
    file_format = out.suffix[1:].lower() or "png"
    if file_format not in _FORMATS:
        raise UserError(f"--out must end in one of .{', .'.join(_FORMATS)}, and {out.name} does not.")

    # Read each loss in bits per byte too, in case the runs have different tokenizers.
    metrics = [metric.strip() for metric in cfg.y.split(",")]
    keys = {key for metric in [*metrics, *map(_in_bits, metrics)] for key in _log_keys(metric)}
    runs = read_runs(cfg.runs or ["out/stdlib"], _X_KEYS[cfg.x], keys)
    if tokenizers_differ(runs):
        note("these runs have different tokenizers, so bits per byte take the place of the loss")
        metrics = [_in_bits(metric) for metric in metrics]
    metrics = list(dict.fromkeys(metrics))
    for metric in metrics:
        _check_logged(runs, metric)

    # The table is printed first, because the picture needs matplotlib, which may not be installed.
    groups = group_by_seed(runs)
    print(report(groups), end="\n\n", flush=True)

    figure = _make_figure(groups, metrics, cfg.x)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, format=file_format)
    print(cfg.out)

    # There is a best run only if all were scored on the same text.
    if len({run.validation for run in runs}) == 1:
        best = min(runs, key=lambda run: run.best.get("val_bits_per_byte", np.inf))
        note(f"to try the best: {command('sample', f'--ckpt={best.folder}')}")


if __name__ == "__main__":
    run_script(main)
