"""Comparing runs: reading their logs, grouping those that differ only in seed, and a table of the groups."""

import ast
import hashlib
import json
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parts.errors import UserError, note, printable

_NAMES_ONLY = ("out_dir", "wandb_project", "wandb_run_name")  # settings that tell runs apart without changing them
_STRETCHES = 80  # into which a curve is cut


@dataclass
class Curve:
    """Each stretch of the log as one point. The mean smooths it, and the extremes keep its spikes."""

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
    curves: dict[str, Curve]  # of the metrics that were asked for and logged
    last: dict[str, float]  # each metric's last value
    best: dict[str, float]  # the line with the lowest val_loss


Group = list[LoggedRun]


def read_runs(paths: list[str], x_key: str, y_keys: Collection[str]) -> list[LoggedRun]:
    """Runs go by their folders' names, unless two are the same."""
    folders = {path: Path(path).expanduser() for path in paths}
    names = [folder.resolve().name for folder in folders.values()]
    if len(set(names)) < len(names):
        names = list(folders)
    names = [printable(name).encode(errors="backslashreplace").decode() for name in names]  # a name may not be UTF-8
    return [_read_run(name, folder, x_key, y_keys) for name, folder in zip(names, folders.values(), strict=True)]


def _read_run(name: str, folder: Path, x_key: str, y_keys: Collection[str]) -> LoggedRun:
    """A log may have millions of lines, so only the numbers that will be drawn are kept."""
    file = folder / "metrics.jsonl"
    if not file.is_file():
        raise UserError(f"there is no {file}. Name the out_dir of a run.")
    pairs: dict[str, array] = defaultdict(lambda: array("d"))
    last: dict[str, float] = {}
    best: dict[str, float] = {}
    least_x = 1 if x_key == "flops" else 0  # a fine-tune's step 0 has no place on a logarithmic axis
    for record in _records(file):
        last |= record
        if record.get("val_loss", math.inf) < best.get("val_loss", math.inf):
            best = record
        for key in y_keys:
            if key in record and record.get(x_key, -1) >= least_x:
                pairs[key].extend((record[x_key], record[key]))
    if not last:
        raise UserError(f"{file} has no logged step yet.")
    if x_key not in last:
        raise UserError(f"{file} has no {x_key}, which older runs did not log. Leave it out, or choose another --x.")
    curves = {key: _curve(np.frombuffer(values).reshape(-1, 2)) for key, values in pairs.items()}
    config = (folder / "config.py").read_text("utf-8", "replace") if (folder / "config.py").is_file() else ""
    versions = _code_versions(folder)
    if fingerprint := re.search(r"(?m)^# tokenizer: (\w{1,8})", config):
        versions["tokenizer"] = fingerprint[1]
    return LoggedRun(name, folder, _settings_in(config), versions, curves, last, best)


def _records(file: Path) -> Iterator[dict[str, float]]:
    """The finite numbers of each line."""
    with open(file, "rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:  # a line that is still being written
                continue
            if isinstance(record, dict):
                yield {key: v for key, v in record.items() if isinstance(v, int | float) and math.isfinite(v)}


def _settings_in(config: str) -> dict[str, object]:
    """RUN/config.py is read and not run."""
    settings = {}
    for key, value in re.findall(r"(?m)^(\w+) = (.*)", config):
        if key not in _NAMES_ONLY:
            with suppress(ValueError, SyntaxError):
                settings[key] = ast.literal_eval(value)
    return settings


def _code_versions(folder: Path) -> dict[str, str]:
    """RUN/code/ has a folder for the start, and one for each resume with other code. Comments do not count."""
    versions: dict[str, list[bytes]] = defaultdict(list)
    for file in sorted(folder.glob("code/*/**/*.py")):
        try:
            version = ast.dump(ast.parse(file.read_bytes())).encode()
        except (SyntaxError, ValueError):  # written for a newer Python, or damaged
            version = file.read_bytes()
        name = "/".join(file.relative_to(folder).parts[2:])
        if version not in versions[name]:
            versions[name].append(version)
    return {name: hashlib.sha256(b"".join(texts)).hexdigest()[:6] for name, texts in versions.items()}


def _curve(points: np.ndarray) -> Curve:  # (N, 2)
    starts = np.linspace(0, len(points), min(_STRETCHES, len(points)), endpoint=False).astype(int)
    x, mean = np.add.reduceat(points, starts).T / np.diff(starts, append=len(points))
    x[-1] = points[-1, 0]  # so that the curve ends where the run does
    return Curve(x, mean, np.minimum.reduceat(points[:, 1], starts), np.maximum.reduceat(points[:, 1], starts))


def tokenizers_differ(runs: list[LoggedRun]) -> bool:
    """Of an older run's tokenizer, only the size is known."""
    fingerprints = {run.versions.get("tokenizer") for run in runs}
    sizes = {run.settings.get("vocab_size") for run in runs}
    return len(fingerprints - {None}) > 1 or (None in fingerprints and len(sizes - {None}) > 1)


def group_by_seed(runs: list[LoggedRun]) -> list[Group]:
    """Runs that are the same but for the seed form a group. Any other run is a group of one."""
    alike = defaultdict(list)
    for run in runs:
        recipe = repr([sorted(item for item in run.settings.items() if item[0] != "seed"), run.versions])
        alike[recipe if "seed" in run.settings else run.name].append(run)
    groups = []
    for group in alike.values():
        if len({run.settings.get("seed") for run in group}) == len(group):
            groups.append(group)
        else:  # what sets them apart is not recorded, so any mean could mix two experiments
            note(f"{group_name(group)} have the same settings, and some the same seed, so each stands alone")
            groups += [[run] for run in group]
    return groups


def group_name(group: Group) -> str:
    """As a shell would abbreviate the names: small_seed{1,2,3}."""
    names = [run.name for run in group]
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names).rstrip("0123456789")
    rests = [name.removeprefix(start) for name in names]
    end = os.path.commonprefix([rest[::-1] for rest in rests])[::-1].lstrip("0123456789")
    return start + "{" + ",".join(rest.removesuffix(end) for rest in rests) + "}" + end


def _mean_and_spread(values: list[float | None], form: str) -> str:
    """The spread is the standard deviation. A dash stands for a figure that one of the runs lacks."""
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return "-"
    if len(set(known)) == 1:
        return format(known[0], form)
    return f"{np.mean(known):{form}} ± {np.std(known, ddof=1):{form}}"


def _differences(run: LoggedRun, runs: list[LoggedRun]) -> str:
    """Those of a run's settings and versions that are not the same in all of `runs`."""
    found = []
    for key, value in run.settings.items():
        if key != "seed" and any(other.settings and other.settings.get(key) != value for other in runs):
            found.append(f"{key}={value:.10g}" if isinstance(value, float) else f"{key}={value!r}")
    for name, version in run.versions.items():
        if any(other.versions.get(name, version) != version for other in runs):
            found.append(f"{name}@{version}")
    return " ".join(found)


def _row(group: Group, runs: list[LoggedRun]) -> dict[str, str]:
    def last(key: str, form: str) -> str:
        return _mean_and_spread([run.last.get(key) for run in group], form)

    def best(key: str) -> str:
        return _mean_and_spread([run.best.get(key) for run in group], ".4f")

    planned = group[0].settings.get("max_iters")
    is_unfinished = planned and any(run.last.get("step") != planned for run in group)
    return {
        "run": group_name(group),
        "best val_loss": "-" if tokenizers_differ(runs) else best("val_loss"),
        "bits per byte": best("val_bits_per_byte"),
        "parameters": last("parameters", ",.0f"),
        "steps": last("step", ",.0f") + (f" of {planned:,}" if is_unfinished else ""),
        "tokens": last("tokens", ",.0f"),
        "FLOPs": last("flops", ".2e"),
        "seconds": last("seconds", ",.1f"),
        "settings that differ": _differences(group[0], runs) or "-",
    }


def table(groups: list[Group]) -> str:
    """A row for each group, in Markdown, without the columns that hold nothing."""
    runs = [run for group in groups for run in group]
    rows = [_row(group, runs) for group in groups]
    columns = []
    for title in rows[0]:
        cells = [row[title] for row in rows]
        if set(cells) != {"-"}:
            width = max(map(len, [title, *cells]))
            columns.append([cell.ljust(width) for cell in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
