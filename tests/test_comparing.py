"""plot.py: its table and its picture."""

import json
import re
import shutil
import statistics
from xml.etree import ElementTree

import faults
import matplotlib.image
import numpy as np
import pytest
from helpers import ROOT, TINY, Process, column, flags, run, write_jsonl
from test_as_a_user import shell

BLUE, ORANGE = (31, 119, 180), (255, 127, 14)


def made_up_run(folder, val_losses=(3.0, 2.0, 2.5), **settings):
    """Ten steps to each evaluation."""
    lines = []
    for step in range(1, 10 * len(val_losses) + 1):
        loss = val_losses[(step - 1) // 10]
        lines.append({"step": step, "tokens": 100 * step, "seconds": step / 2, "loss": loss + 1 / step, "lr": 0.1})
        if step % 10 == 0:
            lines[-1] |= {"val_loss": loss, "val_bits_per_byte": loss / 2}
    write_jsonl(folder / "metrics.jsonl", lines)
    settings = {"seed": 1, "max_iters": 30, "n_layer": 2, "out_dir": str(folder)} | settings
    (folder / "config.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    return folder


def rows_of(printed):
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", printed))
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def pixels_of(path):
    return (matplotlib.image.imread(path)[..., :3] * 255).round()


def drawn_as_svg(folder, *runs, **settings):
    """The picture's elements, with its text as text and not as outlines."""
    (folder / "as_text.py").write_text("import matplotlib\nmatplotlib.rcParams['svg.fonttype'] = 'none'")
    run("plot.py", folder / "as_text.py", *runs, out=folder / "plot.svg", **settings)
    return list(ElementTree.parse(folder / "plot.svg").iter())


@pytest.mark.parametrize("x", ["steps", "tokens", "time"])
def test_each_run_is_drawn_in_its_colour(trained, tmp_path, x):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "tokens": 1, "seconds": 1, "loss": null}\n7\n{"step": 2, "lo')
    printed = run("plot.py", tmp_path, trained, x=x, out=tmp_path / "plot.png").out
    assert (pixels_of(tmp_path / "plot.png") == ORANGE).all(-1).sum() > 500
    assert rows_of(printed)[trained.name]["best val_loss"] == f"{min(column(trained, 'val_loss')):.4f}"
    assert printed.splitlines()[-1] == str(tmp_path / "plot.png")


def test_the_table_merges_seeds_and_shows_only_the_settings_that_differ(tmp_path):
    runs = [made_up_run(tmp_path / f"small_{seed}", [3, best, 2.9], seed=seed) for seed, best in ((1, 2), (12, 2.4))]
    runs.append(made_up_run(tmp_path / "deep", [1.5], n_layer=4))
    small, deep = (rows := rows_of(run("plot.py", *runs).out)).values()
    assert list(rows) == ["small_{1,12}", "deep"]
    assert small["best val_loss"] == f"2.2000 ± {statistics.stdev([2, 2.4]):.4f}"
    assert small["bits per byte"] == f"1.1000 ± {statistics.stdev([1, 1.2]):.4f}"
    assert list(small.values())[3:] == ["30", "3,000", "15.0", "n_layer=2"]
    assert list(deep.values())[1:] == ["1.5000", "0.7500", "10 of 30", "1,000", "5.0", "n_layer=4"]


def test_runs_that_repeat_a_seed_are_not_merged(tmp_path):
    process = run("plot.py", *(made_up_run(tmp_path / name, seed=int(name[1])) for name in ("a1", "a2", "b1")))
    assert list(rows_of(process.out)) == ["a1", "a2", "b1"] and "stands alone" in process.err


def test_runs_with_other_code_are_not_merged_but_a_comment_does_not_count(tmp_path):
    sources = {"old1": "cap = None", "old2": "cap = None  # for now", "new3": "cap = 30"}
    for name, source in sources.items():
        (code := made_up_run(tmp_path / name, seed=int(name[3])) / "code" / "00000000").mkdir(parents=True)
        (code / "model.py").write_text(source)
    rows = rows_of(run("plot.py", *sources, cwd=tmp_path).out)
    old, new = (rows[name]["settings that differ"] for name in ("old{1,2}", "new3"))
    assert old.startswith("model.py@") and new.startswith("model.py@") and old != new


def test_seeds_are_one_colour_with_a_band_between_them(tmp_path):
    runs = [made_up_run(tmp_path / f"seed{seed}", [2 * seed] * 3, seed=seed) for seed in (1, 2)]
    run("plot.py", *runs, x="time", out=tmp_path / "plot.png")
    pixels = pixels_of(tmp_path / "plot.png")
    is_pale_blue = (abs(pixels - (0.2 * np.array(BLUE) + 0.8 * 255)) < 2).all(-1)
    assert is_pale_blue.mean() > 0.03 and not (pixels == ORANGE).all(-1).any()


def test_sixteen_names_stay_text_and_stay_off_the_curves(tmp_path):
    names = ["cost$5_vs_$10", "_x", r"$\frac$", "a b&<c>", *(f"a_rather_long_name_{n}" for n in range(12))]
    elements = drawn_as_svg(tmp_path, *(made_up_run(tmp_path / name, n_layer=n) for n, name in enumerate(names)))
    labels = {element.text: float(element.get("y")) for element in elements if element.text in names}
    panels = [element for element in elements if element.tag.endswith("}rect")]  # those that clip the curves
    assert sorted(labels) == sorted(names) and len(panels) == 4
    assert min(labels.values()) > max(float(panel.get("y")) + float(panel.get("height")) for panel in panels)
    assert max(labels.values()) < float(elements[0].get("viewBox").split()[3])


def test_control_characters_in_a_name_are_shown_and_not_sent(tmp_path):
    printed = run("plot.py", made_up_run(tmp_path / "a\x1b[2J\udcffb")).out
    assert list(rows_of(printed)) == [r"a\x1b[2J\udcffb"]


@pytest.mark.parametrize("name, start", [("p.pdf", b"%PDF"), ("p.JPG", b"\xff\xd8"), ("p", b"\x89PNG")])
def test_the_pictures_format_is_that_of_its_name(tmp_path, name, start):
    run("plot.py", made_up_run(tmp_path / "run"), out=tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_any_logged_metric_is_drawn(tmp_path):
    write_jsonl(tmp_path / "metrics.jsonl", [{"step": n, "loss": 1, "load/$a_$": 700 + n} for n in range(41)])
    assert {"load/$a_$", "700", "740"} <= {element.text for element in drawn_as_svg(tmp_path, tmp_path, y="load/$a_$")}


def test_mistakes_are_named(trained, tmp_path):
    Process("plot.py", tmp_path / "mistyped").is_refused("mistyped")
    Process("plot.py", trained, y="acuracy").is_refused("Did you mean accuracy?", "grad_norm")
    Process("plot.py", trained, out="plot.docx").is_refused(".pdf", "plot.docx")
    hide = faults.at_start(tmp_path, faults.uninstall, "matplotlib")
    assert trained.name in Process("plot.py", hide, trained).is_refused("pip install matplotlib").out


@pytest.mark.slow
def test_a_million_lines_take_little_memory_and_keep_their_spike(trained, tmp_path):
    line = json.loads((trained / "metrics.jsonl").read_text().splitlines()[0])
    (tmp_path / "long").mkdir()
    with open(tmp_path / "long" / "metrics.jsonl", "w") as file:
        for step in range(1_000_000):
            print(json.dumps(line | {"step": step, "grad_norm": 900 if step == 654_321 else step % 7}), file=file)
    (tmp_path / "peak.py").write_text(
        "import atexit, matplotlib\nmatplotlib.rcParams['svg.fonttype'] = 'none'\n"
        "atexit.register(lambda: print(open('/proc/self/status').read()))"
    )
    printed = [shell(f"python {ROOT}/plot.py peak.py {name} --out=plot.svg", tmp_path) for name in (trained, "long")]
    usual, long = (int(re.search(r"VmHWM:\s+(\d+) kB", text)[1]) for text in printed)
    assert long - usual < 200_000 and ">1000<" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_the_manuals_sweep(dataset, tmp_path):
    loop = re.search(r"^```sh\n(for .*?)^```", (ROOT / "docs" / "comparing.md").read_text(), re.DOTALL | re.MULTILINE)[
        1
    ]
    shutil.copytree(dataset, tmp_path / "data" / "mine")
    loop = loop.replace("train.py", f"{ROOT}/train.py {' '.join(flags(TINY))}").replace("plot.py", f"{ROOT}/plot.py")
    rows = rows_of(shell(f"set -e\n{loop}", tmp_path))
    assert len(rows) == 2 and all("±" in row["best val_loss"] for row in rows.values())
