"""TensorBoard and Weights & Biases."""

import pytest
from helpers import column, sabotage, start_training, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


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
