"""TensorBoard and Weights & Biases."""

import faults
import pytest
from helpers import ROOT, column, start_training, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_trackers_continue_the_same_run_and_wandb_gets_no_path(domains, tmp_path):
    dataset = {str(domains): 1}
    out_dir, settings = tmp_path / "run", {"tensorboard_log": True, "wandb_log": True}
    failing = faults.during(tmp_path, [6], faults.run_out_of_memory)
    assert start_training(dataset, out_dir, failing, **settings).wait().code == 1
    assert "warning" not in train(dataset, out_dir, **settings).err
    events = EventAccumulator(str(out_dir / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, 13))
    assert [event.value for event in events] == pytest.approx(column(out_dir, "loss"))
    files = list(out_dir.glob("wandb/offline-run-*/*.wandb"))
    assert (
        len(files) == 2 and files[0].name == files[1].name and all(b"val_loss" in file.read_bytes() for file in files)
    )
    assert not any(str(folder).encode() in file.read_bytes() for file in files for folder in (tmp_path.parent, ROOT))


def test_a_broken_tracker_does_not_stop_training(dataset, tmp_path):
    (tmp_path / "break.py").write_text(
        "import sys\nfrom torch.utils import tensorboard\n"
        "sys.modules['wandb'] = tensorboard.SummaryWriter.add_scalar = None"
    )
    process = train(dataset, tmp_path / "run", tmp_path / "break.py", tensorboard_log=True, wandb_log=True)
    assert process.err.count("continuing without") == 2 and "pip install wandb" in process.err
    assert len(column(tmp_path / "run", "loss")) == 12


def test_weights_and_biases_hears_that_a_diverged_run_failed(dataset, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    start_training(dataset, tmp_path, wandb_log=True, learning_rate=1e30, max_skipped=2).is_refused("diverged")
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    exit_codes, data = [], file.read_bytes()[7:]
    while data:  # each record follows a checksum, its length and its kind
        length = int.from_bytes(data[4:6], "little")
        record, data = Record.FromString(data[7 : 7 + length]), data[7 + length :]
        exit_codes += [record.exit.exit_code] if record.HasField("exit") else []
    assert exit_codes == [1]


def test_a_replacement_that_fails_leaves_the_old_runs_curves(dataset, tmp_path):
    train(dataset, tmp_path, tensorboard_log=True, max_iters=3)
    start_training(dataset, tmp_path, "--overwrite", tensorboard_log=True, learning_rate=1e30, max_skipped=2).wait()
    events = EventAccumulator(str(tmp_path / "set_aside" / "1" / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(column(tmp_path / "set_aside" / "1", "loss"))
