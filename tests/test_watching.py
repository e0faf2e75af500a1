"""Plots and trackers."""

import matplotlib.image
import pytest
from helpers import Process, column, run, sabotage, start_training, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@pytest.mark.parametrize("x", ["steps", "tokens", "time"])
def test_plot_draws_each_run_in_its_colour(trained, tmp_path, x):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "tokens": 1, "seconds": 1, "loss": null}\n{"step": 2, "lo')
    run("plot.py", tmp_path, trained, x=x, out=tmp_path / "plot.png")
    pixels = (matplotlib.image.imread(tmp_path / "plot.png")[..., :3] * 255).round()
    assert (pixels == [255, 127, 14]).all(-1).sum() > 300


def test_plot_names_a_missing_run_and_a_missing_package(trained, tmp_path):
    Process("plot.py", tmp_path / "mistyped").is_refused("mistyped")
    (tmp_path / "hide.py").write_text("import sys\nsys.modules['matplotlib'] = None")
    Process("plot.py", tmp_path / "hide.py", trained).is_refused("pip install matplotlib")


def test_trackers_continue_the_same_run(dataset, tmp_path):
    out_dir, settings = tmp_path / "run", {"tensorboard_log": True, "wandb_log": True}
    failing = sabotage(tmp_path, "if step == 6: raise MemoryError")
    assert start_training(dataset, out_dir, failing, **settings).wait().code == 1
    assert "warning" not in train(dataset, out_dir, **settings).err
    events = EventAccumulator(str(out_dir / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, 13))
    assert [event.value for event in events] == pytest.approx(column(out_dir, "loss"))
    files = list(out_dir.glob("wandb/offline-run-*/*.wandb"))
    assert (
        len(files) == 2 and files[0].name == files[1].name and all(b"val_loss" in file.read_bytes() for file in files)
    )


def test_a_broken_tracker_does_not_stop_training(dataset, tmp_path):
    (tmp_path / "break.py").write_text(
        "import sys\nfrom torch.utils import tensorboard\n"
        "sys.modules['wandb'] = tensorboard.SummaryWriter.add_scalar = None"
    )
    process = train(dataset, tmp_path / "run", tmp_path / "break.py", tensorboard_log=True, wandb_log=True)
    assert process.err.count("going on without") == 2 and "pip install wandb" in process.err
    assert len(column(tmp_path / "run", "loss")) == 12
