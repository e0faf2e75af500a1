"""Comparing runs: reading their logs, grouping those that differ only in seed, and a table of the groups."""

import ast
import hashlib
import json
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parts.errors import UserError, note, printable

_NAMES_ONLY = ("out_dir", "wandb_project", "wandb_run_name")  # settings that tell runs apart without changing them
_MOST_POINTS = 4000  # of a curve: several to a pixel


@dataclass
class Curve:
    points: np.ndarray  # (2, N), x and y as logged; of a long log, the lowest and the highest of each stretch
    smoothed: np.ndarray  # (2, M)


@dataclass
class LoggedRun:
    name: str
    settings: dict[str, object]
    code: dict[str, str]  # a short hash of each source file that the run recorded
    curves: dict[str, Curve]  # of the metrics that were asked for and logged
    last: dict[str, float]  # each metric's last value
    best: dict[str, float]  # the line with the lowest val_loss


def read_runs(paths: list[str], x_key: str, y_keys: Collection[str]) -> list[LoggedRun]:
    """Each path is a run's folder or its metrics.jsonl. Runs go by their folders' names, unless two are the same."""
    files = {}
    for path in dict.fromkeys(paths):
        place = Path(path).expanduser()
        files[path] = place if place.is_file() else place / "metrics.jsonl"
        if not files[path].is_file():
            raise UserError(f"there is no {files[path]}. Name the out_dir of a run.")
    names = [file.resolve().parent.name for file in files.values()]
    if len(set(names)) < len(names):
        names = list(files)
    names = [printable(name).encode(errors="backslashreplace").decode() for name in names]  # a name may not be UTF-8
    return [_read_run(name, file, x_key, y_keys) for name, file in zip(names, files.values(), strict=True)]


def _read_run(name: str, file: Path, x_key: str, y_keys: Collection[str]) -> LoggedRun:
    """A log may have millions of lines, so only the numbers that will be drawn are kept."""
    pairs: dict[str, array] = defaultdict(lambda: array("d"))
    last: dict[str, float] = {}
    best: dict[str, float] = {}
    for record in _records(file):
        last |= record
        if record.get("val_loss", math.inf) < best.get("val_loss", math.inf):
            best = record
        for key in y_keys:
            if key in record and x_key in record:
                pairs[key].extend((record[x_key], record[key]))
    if not last:
        raise UserError(f"{file} has no logged step yet.")
    curves = {key: _curve(np.frombuffer(values).reshape(-1, 2).T) for key, values in pairs.items()}
    return LoggedRun(name, _read_settings(file.parent), _read_code(file.parent), curves, last, best)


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


def _read_settings(folder: Path) -> dict[str, object]:
    """From RUN/config.py, which is read and not run."""
    settings = {}
    if (folder / "config.py").is_file():
        for line in (folder / "config.py").read_text("utf-8", errors="replace").split("\n"):
            key, _, value = line.partition(" = ")
            if key.isidentifier() and key not in _NAMES_ONLY:
                with suppress(ValueError, SyntaxError):
                    settings[key] = ast.literal_eval(value)
    return settings


def _read_code(folder: Path) -> dict[str, str]:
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


def _curve(points: np.ndarray) -> Curve:
    x, y = points
    count = len(y)
    # A centred mean that narrows toward the ends, so that it neither lags nor bends them.
    centres = np.linspace(0, count - 1, min(count, _MOST_POINTS)).round().astype(int)
    room_after = np.maximum(count - 1 - centres, count // 1000)  # a long log's end is still a mean, of what is there
    reach = np.minimum(count // 60, np.minimum(centres // 3, room_after))
    means = [y[centre - side : centre + side + 1].mean() for centre, side in zip(centres, reach, strict=True)]
    # Keeping every nth point would lose the spikes.
    kept, stretch = {0, count - 1}, math.ceil(2 * count / _MOST_POINTS)
    for start in range(0, count, stretch):
        values = y[start : start + stretch]
        kept |= {start + int(values.argmin()), start + int(values.argmax())}
    return Curve(points[:, sorted(kept)], np.array([x[centres], means]))


def group_by_seed(runs: list[LoggedRun]) -> list[list[LoggedRun]]:
    """Runs with the same code and the same settings but for the seed form a group. Any other run is a group of one."""
    alike = defaultdict(list)
    for run in runs:
        recipe = repr([sorted(item for item in run.settings.items() if item[0] != "seed"), run.code])
        alike[recipe if "seed" in run.settings else run.name].append(run)
    groups = []
    for group in alike.values():
        if len({run.settings.get("seed") for run in group}) == len(group):
            groups.append(group)
        else:  # what sets them apart is not recorded, so any mean could mix two experiments
            note(f"{group_name(group)} have the same settings, and some the same seed, so each stands alone")
            groups += [[run] for run in group]
    return groups


def group_name(group: list[LoggedRun]) -> str:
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
    """Those of a run's settings and source files that are not the same in all of `runs`."""
    found = []
    for key, value in run.settings.items():
        if key != "seed" and any(other.settings and other.settings.get(key) != value for other in runs):
            found.append(f"{key}={value:.10g}" if isinstance(value, float) else f"{key}={value!r}")
    for name, version in run.code.items():
        if any(other.code.get(name, version) != version for other in runs):
            found.append(f"{name}@{version}")
    return " ".join(found)


def table(groups: list[list[LoggedRun]]) -> str:
    """A row for each group, in Markdown."""
    rows = [["run", "best val_loss", "bits per byte", "steps", "tokens", "seconds", "settings that differ"]]
    for group in groups:
        settings = group[0].settings
        steps = _mean_and_spread([run.last.get("step") for run in group], ",.0f")
        if "max_iters" in settings and any(run.last.get("step") != settings["max_iters"] for run in group):
            steps += f" of {settings['max_iters']:,}"
        rows.append(
            [
                group_name(group),
                _mean_and_spread([run.best.get("val_loss") for run in group], ".4f"),
                _mean_and_spread([run.best.get("val_bits_per_byte") for run in group], ".4f"),
                steps,
                _mean_and_spread([run.last.get("tokens") for run in group], ",.0f"),
                _mean_and_spread([run.last.get("seconds") for run in group], ",.1f"),
                _differences(group[0], [other[0] for other in groups]),
            ]
        )
    if not any(row[-1] for row in rows[1:]):
        rows = [row[:-1] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
