"""plot.py: its table and its picture."""

import json
import random
import re
import shutil
import tracemalloc

import faults
import matplotlib.image
import numpy as np
import pytest
from helpers import ROOT, Process, column, flags, fork_with, run, train, write_jsonl
from matplotlib.figure import Figure
from test_as_a_user import shell

import plot
from extras.comparing import group_by_seed, p_value, read_runs, report

BLUE, ORANGE = (31, 119, 180), (255, 127, 14)


def made_up_run(folder, val_losses=(3.0, 2.0, 2.5), flops=10**9, tokenizer="", **settings):
    """Ten steps to each evaluation, after one at step 0. `flops` is of a step."""
    lines = [{"step": 0, "tokens": 0, "seconds": 0, "val_loss": 9, "val_bits_per_byte": 4.5}]
    for step in range(1, 10 * len(val_losses) + 1):
        loss = val_losses[(step - 1) // 10]
        lines.append({"step": step, "tokens": 100 * step, "seconds": step / 2, "loss": loss + 1 / step, "lr": 0.1})
        if step % 10 == 0:
            lines[-1] |= {"val_loss": loss, "val_bits_per_byte": loss / 2}
    for line in lines if flops else []:
        line |= {"flops": flops * line["step"], "parameters": 12345}
    write_jsonl(folder / "metrics.jsonl", lines)
    settings = {"seed": 1, "max_iters": 30, "n_layer": 2, "out_dir": str(folder)} | settings
    config = [f"{key} = {value!r}" for key, value in settings.items()] + [f"# tokenizer: {tokenizer}"] * bool(tokenizer)
    (folder / "config.py").write_text("\n".join(config))
    return folder


def report_of(*folders):
    return report(group_by_seed(read_runs(list(map(str, folders)), "step", [])))


def table_of(*folders):
    return rows_of(report_of(*folders))


def rows_of(printed):
    """Each row's cells by their headings, with the lines below the tables as its "size" and its "differences"."""
    rows = {}
    for section in printed.split("\n\n"):
        if section.startswith("run  "):
            header, *lines = section.splitlines()
            starts = {match[0]: match.start() for match in re.finditer(r"\S+( \S+)*", header)}
            for line in lines:
                cells = [
                    line[start:end].strip()
                    for start, end in zip(starts.values(), [*starts.values(), None][1:], strict=True)
                ]
                rows[cells[0]] = dict(zip(starts, cells, strict=True))
        for name, size, differences in re.findall(r"(?m)^(\S.*)\n    (.*(?:\n.* s$)?)\n?((?:    .*\n?)*)", section):
            rows.get(name, {}).update(size=" ".join(size.split()), differences=" ".join(differences.split()))
    return rows


def pixels_of(path):
    return (matplotlib.image.imread(path)[..., :3] * 255).round()


@pytest.fixture
def plotted(monkeypatch, tmp_path):
    """Runs plot.py in this process, and gives the figure that it saved."""

    def run_plot(*runs, **settings):
        figures, save = [], Figure.savefig
        with monkeypatch.context() as patch:
            patch.setattr(
                Figure, "savefig", lambda self, *args, **more: figures.append(self) or save(self, *args, **more)
            )
            patch.setattr("sys.argv", ["plot.py", *map(str, runs), *flags({"out": tmp_path / "plot.png"} | settings)])
            plot.main()
        return figures[0]

    return run_plot


def titles_of(figure):
    return [axes.get_title("left").split()[0] for axes in figure.axes]


def ends_in(axes):
    return [tuple(line.get_xydata()[0]) for line in axes.lines if line.get_marker() == "D"]


def test_a_real_run_is_drawn_beside_one_that_is_being_written(trained, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "tokens": 1, "seconds": 1, "loss": null}\n7\n{"step": 2, "lo')
    printed = run("plot.py", tmp_path, trained, x="tokens", out=tmp_path / "plot.png").out
    assert (pixels_of(tmp_path / "plot.png") == ORANGE).all(-1).sum() > 300
    assert rows_of(printed)[trained.name]["val_loss"] == f"{min(column(trained, 'val_loss')):.4f}"
    assert printed.splitlines()[-1] == str(tmp_path / "plot.png")


def test_the_table_merges_seeds_and_shows_only_the_settings_that_differ(tmp_path):
    runs = [made_up_run(tmp_path / f"small_{seed}", [3, best, 2.9], seed=seed) for seed, best in ((1, 2), (12, 2.4))]
    runs.append(made_up_run(tmp_path / "older", [1.5], flops=None, n_layer=4))
    older, small = (rows := table_of(*runs)).values()
    assert list(rows) == ["older", "small_{1,12}"]
    assert list(small.values())[1:5] == ["2.2000", "1.1000", "+0.7000", "unfinished"]
    assert small["size"] == "12,345 parameters, 30 steps, 3,000 tokens, 3.00e+10 FLOPs, 15.0 s"
    assert (older["size"], older["differences"]) == ("10 steps, 1,000 tokens, 5.0 s", "n_layer=4")


def arms(folder, losses_of_arms):
    return [
        made_up_run(folder / f"{'abcd'[arm]}{seed}", [9, 9, loss], seed=seed, n_layer=arm)
        for arm, losses in enumerate(losses_of_arms)
        for seed, loss in enumerate(losses)
    ]


def test_the_verdict_is_students_t_test(tmp_path):
    stats = pytest.importorskip("scipy.stats")
    for t, degrees in ((0.3, 2), (4.3, 2), (2.5, 7), (12, 3)):
        assert p_value(t, 1, degrees) == pytest.approx(2 * stats.t.sf(t, degrees), rel=0.01)
    losses = [[2.0, 2.02, 2.01], [2.2, 2.23], [2.0, 2.04], [2.5]]
    best, near, far, alone = table_of(*arms(tmp_path, losses)).values()
    assert [row["verdict"] for row in (best, near, far, alone)] == ["best", "within noise", "worse", "needs 2 seeds"]
    standard_error = 0.205 / stats.ttest_ind(losses[1], losses[0]).statistic
    assert far["behind the best"] == f"+0.2050 ± {standard_error:.4f}"


@pytest.mark.parametrize("count", [2, 4])
def test_arms_that_differ_only_by_chance_are_seldom_called_different(tmp_path, count):
    rng, claims = random.Random(0), 0
    for _ in range(100):
        claims += "worse" in report_of(*arms(tmp_path, [[rng.gauss(2, 0.01) for _ in "12"] for _ in range(count)]))
    assert claims <= 12


def test_the_report_fits_80_columns(tmp_path):
    names = [f"{'a_very_long_name_' * 5}{arm}_{seed}" for arm in "ab" for seed in (1, 2)]
    runs = [made_up_run(tmp_path / name, seed=int(name[-1]), note=name[:-1] * 2) for name in names]
    assert max(map(len, report_of(*runs).splitlines())) <= 80


def test_runs_that_were_scored_on_different_text_are_not_ranked_together(dataset, domains, tmp_path):
    same = {"a": {}, "b": {"batch_size": 7, "block_size": 24}, "c": {"eval_iters": 0}}
    for name, settings in (same | {"rows": {"eval_iters": 2}}).items():
        train(dataset, tmp_path / name, **{"eval_iters": "auto", "max_iters": 2} | settings)
    train(domains, tmp_path / "other", eval_iters="auto", max_iters=2)
    assert report_of(*(tmp_path / name for name in same)).count("verdict") == 1
    printed = report_of(*tmp_path.iterdir())
    assert printed.count("verdict") == 3 and "evaluate.py" in printed


def test_seeds_share_a_row_although_a_budget_chose_differently_for_them(tmp_path):
    for seed, steps in ((1, 30), (2, 33)):
        with open(made_up_run(tmp_path / f"s{seed}", seed=seed, max_iters=steps) / "config.py", "a") as config:
            config.write("\n# not given: max_iters")
    assert list(table_of(tmp_path / "s1", tmp_path / "s2")) == ["s{1,2}"]


@pytest.mark.parametrize("anchor", ["import math\n", "            log.record_step("], ids=["at the top", "in the loop"])
def test_an_edit_to_a_new_file_separates_runs_and_is_named(dataset, tmp_path, anchor):
    indent = anchor.partition("log")[0] if "log" in anchor else ""
    fork = fork_with(tmp_path, [(anchor, f"{indent}import lion\n{anchor}")], "train.py")
    for seed, rate in ((1, 1), (2, 1), (3, 20)):
        (fork / "lion.py").write_text(f"RATE = {rate}\n")
        train(dataset, tmp_path / f"run{seed}", root=fork, seed=seed, max_iters=1)
    rows = table_of(*(tmp_path / f"run{seed}" for seed in (1, 2, 3)))
    assert set(rows) == {"run{1,2}", "run3"} and re.fullmatch(r"lion.py@\w+", rows["run3"]["differences"])
    said = train(dataset, tmp_path / "run1", root=fork, seed=1, max_iters=1).err
    assert "is finished" in said and "old code's" in said and "lion.py" in said


@pytest.mark.filterwarnings("error")
def test_by_flops_the_axes_are_logarithmic_and_each_budgets_best_is_named(plotted, tmp_path):
    sweep = {"a8": (1e9, 3.0), "a16": (0.95e9, 3.2), "b8": (1e10, 2.7), "b16": (1.05e10, 2.5), "wasted": (1e11, 2.6)}
    runs = [made_up_run(tmp_path / name, [4, loss], flops, n_embd=name) for name, (flops, loss) in sweep.items()]
    axes = plotted(*runs, x="flops").axes[0]
    assert axes.get_xscale() == axes.get_yscale() == "log" and 1e8 < axes.get_xlim()[0] < 1e9
    assert ends_in(axes) == [(20 * flops, loss) for flops, loss in sweep.values()]
    assert [text.get_text() for text in axes.texts] == ["a8", "b16"]


@pytest.mark.filterwarnings("error")
def test_a_fine_tune_that_has_only_its_step_0_is_drawn(plotted, tmp_path):
    young = made_up_run(tmp_path / "young", [])
    assert ends_in(plotted(young).axes[0]) == [(0, 9)]
    assert titles_of(plotted(young, x="flops"))[0] == "loss"


@pytest.mark.parametrize(
    "one, other, differ",
    [
        ({"tokenizer": "ab12", "vocab_size": 512}, {"tokenizer": "cd34", "vocab_size": 512}, True),
        ({"tokenizer": "ab12", "vocab_size": 512}, {"tokenizer": "ab12", "vocab_size": 576}, False),  # padding
        ({"tokenizer": "ab12", "vocab_size": 512}, {"vocab_size": 576}, True),
        ({"tokenizer": "ab12", "vocab_size": 512}, {"vocab_size": 512}, False),
    ],
)
def test_runs_with_different_tokenizers_are_compared_in_bits(plotted, tmp_path, capsys, one, other, differ):
    runs = made_up_run(tmp_path / "one", **one), made_up_run(tmp_path / "other", seed=2, **other)
    figure, rows = plotted(*runs, y="val_loss"), rows_of(capsys.readouterr().out)
    assert titles_of(figure) == ["val_bits_per_byte" if differ else "val_loss"]
    assert ends_in(figure.axes[0]) == 2 * [(30, 1.25 if differ else 2.5)]
    assert list(rows) == ["one", "other"] and (rows["one"]["val_loss"] == "-") == differ


def test_runs_that_repeat_a_seed_are_not_merged(tmp_path, capsys):
    rows = table_of(*(made_up_run(tmp_path / name, seed=int(name[1])) for name in ("a1", "a2", "b1")))
    assert list(rows) == ["a1", "a2", "b1"] and "are not averaged" in capsys.readouterr().err


def test_runs_with_other_code_are_not_merged_but_a_comment_does_not_count(tmp_path):
    sources = {"old1": "cap = None", "old2": "cap = None  # for now", "new3": "cap = 30"}
    for name, source in sources.items():
        (code := made_up_run(tmp_path / name, seed=int(name[3])) / "code" / "00000000").mkdir(parents=True)
        (code / "model.py").write_text(source)
    rows = table_of(*(tmp_path / name for name in sources))
    old, new = (rows[name]["differences"] for name in ("old{1,2}", "new3"))
    assert old.startswith("model.py@") and new.startswith("model.py@") and old != new


def test_seeds_are_one_colour_with_a_band_between_them(plotted, tmp_path):
    runs = [made_up_run(tmp_path / f"seed{seed}", [2 * seed] * 3, seed=seed) for seed in (1, 2)]
    plotted(*runs, x="time")
    pixels = pixels_of(tmp_path / "plot.png")
    is_pale_blue = (abs(pixels - (0.2 * np.array(BLUE) + 0.8 * 255)) < 2).all(-1)
    assert is_pale_blue.mean() > 0.03 and not (pixels == ORANGE).all(-1).any()


def test_sixteen_names_stay_text_and_stay_off_the_curves(plotted, tmp_path):
    names = ["cost$5_vs_$10", "_x", r"$\frac$", "a b&<c>", *(f"a_rather_long_name_{n}" for n in range(12))]
    runs = [made_up_run(tmp_path / name, [1 + abs(n - 2)], n_layer=n) for n, name in enumerate(names)]
    figure = plotted(*runs, x="flops", y="loss")  # which also names the best, the third
    (legend,), (axes,) = figure.legends, figure.axes
    assert [text.get_text() for text in legend.get_texts()] == names
    assert 0 <= legend.get_window_extent().y0 < legend.get_window_extent().y1 < axes.get_window_extent().y0


def test_control_characters_in_a_name_are_shown_and_not_sent(tmp_path):
    assert list(table_of(made_up_run(tmp_path / "a\x1b[2J\udcffb"))) == [r"a\x1b[2J\udcffb"]


@pytest.mark.parametrize("name, start", [("p.pdf", b"%PDF"), ("p.JPG", b"\xff\xd8"), ("p", b"\x89PNG")])
def test_the_pictures_format_is_that_of_its_name(plotted, tmp_path, name, start):
    plotted(made_up_run(tmp_path / "run"), y="lr", out=tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_each_metric_has_a_panel_and_a_long_log_keeps_its_spike(plotted, tmp_path):
    lines = [{"step": n, "loss": 1, "load/$a_$": 900 if n == 6543 else n % 7} for n in range(10_000)]
    figure = plotted(write_jsonl(tmp_path / "metrics.jsonl", lines).parent, y="load/$a_$, loss")
    assert titles_of(figure) == ["load/$a_$", "loss"] and figure.axes[0].get_ylim()[1] > 900
    assert ends_in(figure.axes[0]) == [(9999, pytest.approx(3, abs=0.1))]


def test_mistakes_are_named(trained, tmp_path):
    Process("plot.py", tmp_path / "mistyped").is_refused("mistyped")
    Process("plot.py", trained, y="acuracy").is_refused("Did you mean accuracy?", "grad_norm")
    Process("plot.py", trained, out="plot.docx").is_refused(".pdf", "plot.docx")
    Process("plot.py", made_up_run(tmp_path / "older", flops=None), x="flops").is_refused("older", "no flops")
    hide = faults.at_start(tmp_path, faults.uninstall, "matplotlib")
    assert trained.name in Process("plot.py", hide, trained).is_refused("pip install matplotlib").out


@pytest.mark.slow
def test_reading_a_long_log_keeps_only_the_numbers_to_draw(trained, tmp_path):
    line = json.loads((trained / "metrics.jsonl").read_text().splitlines()[0])
    write_jsonl(tmp_path / "metrics.jsonl", [line | {"step": step} for step in range(20_000)])
    tracemalloc.start()
    read_runs([str(tmp_path)], "step", ["loss"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 50


@pytest.mark.slow
def test_the_manuals_example_leads_from_an_edit_to_a_verdict(dataset, tmp_path):
    loop = re.search(r"^```sh\n(for .*?)^```", (ROOT / "docs" / "training.md").read_text(), re.DOTALL | re.MULTILINE)[1]
    fork = fork_with(tmp_path, [])
    shutil.copytree(dataset, fork / "data" / "mine")
    printed = shell("set -e\n" + loop.replace("1.5e11", "3e9"), fork)
    rows = rows_of(printed[re.search("^run  ", printed, re.MULTILINE).start() :])  # The runs print before the table.
    assert len(rows) == 2 and any("±" in row["behind the best"] for row in rows.values())
    assert printed.count("model.py@") == 2
