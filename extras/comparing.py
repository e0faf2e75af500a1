"""Comparing runs: reading their logs, grouping those that differ only in seed, and judging the differences."""

import ast
import hashlib
import json
import math
import os
import re
import textwrap
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parts.errors import UserError, note, printable

_NAMES_ONLY = ("out_dir", "wandb_project", "wandb_run_name")  # settings that tell runs apart without changing them
_CURVE_POINTS = 80
_WIDTH = 80  # columns of the table
_FALSE_ALARMS = 0.05  # about how often a table may claim a difference between runs that differ only by chance


@dataclass
class Curve:
    """Each point stands for a part of the log. The mean smooths it, and the extremes keep its spikes."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass
class LoggedRun:
    name: str
    folder: Path
    settings: dict[str, object]
    versions: dict[str, str]  # a short hash of the tokenizer and of each source file, where the run recorded them
    not_given: set[str]  # the settings that a budget chose, or that were on auto
    validation: str  # equal for runs that were scored on the same text
    curves: dict[str, Curve]  # of the metrics that were asked for and logged
    last: dict[str, float]  # each metric's last value
    best: dict[str, float]  # the line with the lowest val_loss


Group = list[LoggedRun]


def read_runs(paths: list[str], x_key: str, y_keys: Collection[str]) -> list[LoggedRun]:
    """Each run is named after its folder. If two folders have the same name, all runs are named by their paths."""
    folders = {path: Path(path).expanduser() for path in paths}
    names = [folder.resolve().name for folder in folders.values()]
    if len(set(names)) < len(names):
        names = list(folders)
    names = [printable(name).encode(errors="backslashreplace").decode() for name in names]  # A name may not be UTF-8.
    return [_read_run(name, folder, x_key, y_keys) for name, folder in zip(names, folders.values(), strict=True)]


def _read_run(name: str, folder: Path, x_key: str, y_keys: Collection[str]) -> LoggedRun:
    """A log may have millions of lines, so only the numbers that will be drawn are kept."""
    file = folder / "metrics.jsonl"
    if not file.is_file():
        raise UserError(f"there is no {file}. Name the out_dir of a run.")

    # Collect the (x, y) points of each metric, the last values, and the line with the lowest validation loss.
    pairs: dict[str, array] = defaultdict(lambda: array("d"))
    last: dict[str, float] = {}
    best: dict[str, float] = {}
    min_x = 1 if x_key == "flops" else 0  # A fine-tune's step 0 has 0 FLOPs, which a log axis cannot show.
    for record in _records(file):
        last |= record
        if record.get("val_loss", math.inf) < best.get("val_loss", math.inf):
            best = record
        for key in y_keys:
            if key in record and record.get(x_key, -1) >= min_x:
                pairs[key].extend((record[x_key], record[key]))
    if not last:
        raise UserError(f"{file} has no logged step yet.")
    if x_key not in last:
        raise UserError(f"{file} has no {x_key}, which older runs did not log. Leave it out, or choose another --x.")
    curves = {key: _curve(np.frombuffer(values).reshape(-1, 2)) for key, values in pairs.items()}

    # config.py has the settings. Its comments record the tokenizer and the validation text.
    config_file = folder / "config.py"
    config = config_file.read_text("utf-8", "replace") if config_file.is_file() else ""
    versions = _code_versions(folder)
    comments = dict(re.findall(r"(?m)^# ([\w ]+): (.*)", config))
    if "tokenizer" in comments:
        versions["tokenizer"] = comments["tokenizer"][:8]
    settings = _settings_in(config)

    # An earlier release did not record its validation text. For such a run, the settings that chose it are compared.
    deciding = ["dataset", "curriculum"]
    if settings.get("eval_iters"):
        deciding += ["eval_iters", "batch_size", "block_size"]
    validation = comments.get("validation") or repr([settings.get(key) for key in deciding])
    not_given = set(comments.get("not given", "").split())
    return LoggedRun(name, folder, settings, versions, not_given, validation, curves, last, best)


def _records(file: Path) -> Iterator[dict[str, float]]:
    """The finite numbers of each line."""
    with open(file, "rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:  # The run may still be writing this line.
                continue
            if isinstance(record, dict):
                yield {key: v for key, v in record.items() if isinstance(v, int | float) and math.isfinite(v)}


def _settings_in(config: str) -> dict[str, object]:
    """Parse the settings in the text of RUN/config.py, without executing it."""
    settings = {}
    for key, value in re.findall(r"(?m)^(\w+) = (.*)", config):
        if key not in _NAMES_ONLY:
            with suppress(ValueError, SyntaxError):
                settings[key] = ast.literal_eval(value)
    return settings


def _code_versions(folder: Path) -> dict[str, str]:
    """A short hash of each source file that the run used. Comments do not change it."""
    # RUN/code/ has a folder for the start, and one for each resume with other code.
    versions: dict[str, list[bytes]] = defaultdict(list)
    for file in sorted(folder.glob("code/*/**/*.py")):
        try:
            version = ast.dump(ast.parse(file.read_bytes())).encode()
        except (SyntaxError, ValueError):  # The file is damaged, or was written for a newer Python.
            version = file.read_bytes()
        name = "/".join(file.relative_to(folder).parts[2:])
        if version not in versions[name]:
            versions[name].append(version)
    return {name: hashlib.sha256(b"".join(texts)).hexdigest()[:6] for name, texts in versions.items()}


def _curve(points: np.ndarray) -> Curve:
    """Reduce `points` (N, 2) to at most _CURVE_POINTS bins of consecutive points."""
    bins = min(_CURVE_POINTS, len(points))
    starts = np.linspace(0, len(points), bins, endpoint=False).astype(int)  # (bins,)
    sizes = np.diff(starts, append=len(points))  # (bins,)
    x, mean = np.add.reduceat(points, starts).T / sizes
    x[-1] = points[-1, 0]  # The curve ends where the run does.
    low = np.minimum.reduceat(points[:, 1], starts)
    high = np.maximum.reduceat(points[:, 1], starts)
    return Curve(x, mean, low, high)


def tokenizers_differ(runs: list[LoggedRun]) -> bool:
    """An older run did not record its tokenizer's hash, so then the vocabulary sizes are compared."""
    fingerprints = {run.versions.get("tokenizer") for run in runs}
    sizes = {run.settings.get("vocab_size") for run in runs}
    return len(fingerprints - {None}) > 1 or (None in fingerprints and len(sizes - {None}) > 1)


def group_by_seed(runs: list[LoggedRun]) -> list[Group]:
    """Runs of the same experiment with different seeds form a group. Any other run is a group of one."""
    experiments: list[Group] = []
    for run in runs:
        for group in experiments:
            if all(_is_same_experiment(run, other) for other in group):
                group.append(run)
                break
        else:
            experiments.append([run])

    groups = []
    for group in experiments:
        if len({run.settings.get("seed") for run in group}) == len(group):
            groups.append(group)
        else:  # Whatever sets them apart was not recorded, so their mean could mix two experiments.
            note(f"{group_name(group)} have the same settings, and some the same seed, so they are not averaged")
            groups += [[run] for run in group]
    return groups


def _is_same_experiment(one: LoggedRun, other: LoggedRun) -> bool:
    is_recorded = "seed" in one.settings and "seed" in other.settings
    has_same_code_and_text = (one.versions, one.validation) == (other.versions, other.validation)
    return is_recorded and has_same_code_and_text and not _different_settings(one, other)


def _different_settings(one: LoggedRun, other: LoggedRun) -> set[str]:
    """Settings that a budget chose are ignored. They depend on timing, so they differ even between seeds."""
    keys = (one.settings.keys() | other.settings.keys()) - (one.not_given & other.not_given) - {"seed"}
    return {key for key in keys if one.settings.get(key) != other.settings.get(key)}


def group_name(group: Group) -> str:
    """The runs' names, abbreviated as in a shell: small_seed{1,2,3}."""
    names = [run.name for run in group]
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names).rstrip("0123456789")
    rests = [name.removeprefix(start) for name in names]
    end = os.path.commonprefix([rest[::-1] for rest in rests])[::-1].lstrip("0123456789")
    return start + "{" + ",".join(rest.removesuffix(end) for rest in rests) + "}" + end


def report(groups: list[Group]) -> str:
    """A table for each validation text, with its groups ranked, and then what sets each group apart."""
    by_text = defaultdict(list)
    for group in groups:
        by_text[group[0].validation].append(group)
    sections = [_table(comparable) for comparable in by_text.values()]
    if len(by_text) > 1:
        sections.append(
            textwrap.fill(
                "Each table's runs were scored on different text, so the tables cannot be compared. For figures that "
                "can, give every run the same text: evaluate.py --ckpt=RUN --input=TEXT",
                _WIDTH,
            )
        )
    runs = [run for group in groups for run in group]
    sections.append("\n".join(_describe(group, runs) for group in groups))
    return "\n\n".join(sections)


def _table(groups: list[Group]) -> str:
    # The loss of a token depends on the tokenizer, and bits per byte do not.
    in_bits = tokenizers_differ([run for group in groups for run in group])
    metric = "val_bits_per_byte" if in_bits else "val_loss"
    ranked = sorted(groups, key=lambda group: np.mean(_best_values(group, metric)))
    rows = [["run", "val_loss", "bits/byte", "behind the best", "verdict"]]
    for group in ranked:
        loss = "-" if in_bits else _format_mean(_best_values(group, "val_loss"))
        bits = _format_mean(_best_values(group, "val_bits_per_byte"))
        rows.append([group_name(group), loss, bits, *_compare(group, ranked, metric)])

    # Align the columns. The names get whatever width the other columns leave.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], _WIDTH - sum(width + 2 for width in widths[1:]))
    lines = []
    for name, *cells in rows:
        if len(name) > widths[0]:  # A long name gets a line of its own.
            lines += textwrap.wrap(name, _WIDTH)
            name = ""
        lines.append("  ".join(cell.ljust(width) for cell, width in zip([name, *cells], widths, strict=True)).rstrip())
    return "\n".join(lines)


def _best_values(group: Group, metric: str) -> np.ndarray:
    """The metric at each run's best evaluation. It is infinite for a run that has not been evaluated yet."""
    return np.array([run.best.get(metric, math.inf) for run in group])


def _format_mean(values: np.ndarray) -> str:
    return f"{values.mean():.4f}" if np.isfinite(values).all() else "-"


def _compare(group: Group, ranked: list[Group], metric: str) -> tuple[str, str]:
    """The difference from the best group with its standard error, and a verdict by Student's t-test."""
    values = _best_values(group, metric)
    best = _best_values(ranked[0], metric)
    if not np.isfinite(values).all():
        return "", "not evaluated"
    if group is ranked[0]:
        return "", "best" if all(map(_is_finished, group)) else "unfinished"
    difference = values.mean() - best.mean()
    if not all(map(_is_finished, group + ranked[0])):
        return f"+{difference:.4f}", "unfinished"
    if min(len(values), len(best)) < 2:
        return f"+{difference:.4f}", "needs 2 seeds"

    # The test pools the variance of the two groups.
    degrees_of_freedom = len(values) + len(best) - 2
    variance = (values.var() * len(values) + best.var() * len(best)) / degrees_of_freedom
    standard_error = math.sqrt(variance * (1 / len(values) + 1 / len(best)))
    # More comparisons give more chances of a false alarm, so the threshold is divided among them (Bonferroni).
    is_clear = p_value(difference, standard_error, degrees_of_freedom) < _FALSE_ALARMS / (len(ranked) - 1)
    return f"+{difference:.4f} ± {standard_error:.4f}", "worse" if is_clear else "within noise"


def p_value(difference: float, standard_error: float, degrees_of_freedom: int) -> float:
    """How often chance alone gives a difference this large, in either direction."""
    # With t = sqrt(df) tan(angle), the density of Student's t is proportional to cos(angle)^(df - 1).
    angles = np.linspace(0, math.pi / 2, 100_001)
    density = np.cos(angles) ** (degrees_of_freedom - 1)
    observed = math.atan2(difference, standard_error * math.sqrt(degrees_of_freedom))
    return float(density[angles >= observed].sum() / density.sum())


def _is_finished(run: LoggedRun) -> bool:
    return (run.folder / "finished").exists() or run.last.get("step") == run.settings.get("max_iters")


def _describe(group: Group, runs: list[LoggedRun]) -> str:
    """The group's mean size and cost, and the settings and files in which it differs from other runs."""
    facts = []
    forms = {
        "parameters": "{:,.0f} parameters",
        "step": "{:,.0f} steps",
        "tokens": "{:,.0f} tokens",
        "flops": "{:.2e} FLOPs",
        "seconds": "{:,.1f} s",
    }
    for key, form in forms.items():
        if all(key in run.last for run in group):
            facts.append(form.format(np.mean([run.last[key] for run in group])))
    lines = [", ".join(facts), " ".join(_differences(group[0], runs))]
    wrapped = [textwrap.fill(line, _WIDTH, initial_indent="    ", subsequent_indent="    ") for line in lines if line]
    return printable("\n".join([textwrap.fill(group_name(group), _WIDTH), *wrapped]))


def _differences(run: LoggedRun, runs: list[LoggedRun]) -> list[str]:
    """What sets the run apart from the others: settings as KEY=VALUE, and files as NAME@HASH."""
    keys = {key for other in runs if other.settings for key in _different_settings(run, other)}
    found = []
    for key, value in run.settings.items():
        if key in keys:
            found.append(f"{key}={value:.10g}" if isinstance(value, float) else f"{key}={value!r}")
    for name, version in run.versions.items():
        others = {other.versions.get(name) for other in runs if other.versions}
        if name.startswith(("extras/", "variants/", "tokenizer")):  # Where a run lacks these, its settings say why.
            others.discard(None)
        if others != {version}:
            found.append(f"{name}@{version}")
    return found
