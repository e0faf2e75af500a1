"""Living under torchrun or SLURM, which start a command again by themselves, and repeat an error in each process."""

import os
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist


def _launch_file(name: str) -> Path | None:
    """A file in torchrun's own folder, which lasts over its restarts and no longer."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # FOLDER/attempt_0/RANK/error.json
    return error_file.parents[2] / f"wrenlm_{name}" if error_file.name == "error.json" else None


def launch_time(this_start: float) -> float:
    """When the command first began, on the monotonic clock. A restart by torchrun is still the same command."""
    if not (file := _launch_file("clock")):
        return this_start
    with open(file, "a") as times:
        times.write(f"{this_start}\n")
    return float(file.read_text().split()[0])


def mark_as_begun() -> None:
    if marker := _launch_file("began"):
        marker.touch()


def is_restart() -> bool:
    """Whether torchrun or SLURM, not a person, started this again. torchrun does not count another node's failure."""
    counted = any(os.environ.get(f"{name}_RESTART_COUNT", "0") not in ("", "0") for name in ("TORCHELASTIC", "SLURM"))
    return counted or ((marker := _launch_file("began")) is not None and marker.exists())


def first_to_fail(explained: bool) -> bool:
    """Whether this process should print its error: not if it only repeats, or follows from, another's."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return True
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    with suppress(RuntimeError):
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=3))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        if store.add(f"wrenlm/errors/{attempt}", int(explained)) > explained:
            time.sleep(1)  # torchrun kills everyone once one exits, so let the first finish speaking
            return False
    return True
