"""The peak memory of each process on the CPU, from its start to its exit: plain and sharded, starting and resuming."""

import os
import socket
import subprocess
import tempfile
from dataclasses import dataclass

from bench.running import command, print_row, run
from configurator import Count, configure
from parts.errors import UserError, run_script


@dataclass
class Settings:
    processes: Count = 4  # each needs up to 25 bytes a parameter
    n_layer: Count = 9  # with this width and a vocabulary of 32,000, 147M parameters
    n_embd: Count = 1024  # width
    modes: str = "ddp,fsdp"  # which to measure


def _peak_gigabytes(processes: int, **settings: object) -> list[float]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    shared = {
        "WORLD_SIZE": str(processes),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
    }
    started = [
        subprocess.Popen(
            command("train.py", **settings), env=os.environ | shared | {"RANK": str(rank)}, stdout=subprocess.DEVNULL
        )
        for rank in range(processes)
    ]
    ends = [os.wait4(process.pid, 0) for process in started]
    if any(status for _, status, _ in ends):
        raise UserError("train.py failed.")
    return [usage.ru_maxrss * 1024 / 1e9 for _, _, usage in ends]


def main() -> None:
    cfg = configure(Settings)
    shape = {"n_layer": cfg.n_layer, "n_embd": cfg.n_embd, "n_head": 8, "block_size": 64, "batch_size": cfg.processes}
    with tempfile.TemporaryDirectory() as folder:
        run("prepare.py", out_dir=f"{folder}/data", vocab_size=32000)  # Python's library has words enough for that
        common = shape | {"dataset": f"{folder}/data", "device": "cpu", "dtype": "float32", "compile": False}
        print_row("mode", "GB of each process, starting", "resuming", "ratio of the largest", header=True)
        for mode in cfg.modes.split(","):
            settings = common | {"out_dir": f"{folder}/{mode}", "fsdp": mode == "fsdp"}
            peaks = [_peak_gigabytes(cfg.processes, **settings, stop_after=stop) for stop in (2, 4)]
            cells = (", ".join(f"{peak:.2f}" for peak in each) for each in peaks)
            print_row(mode, *cells, f"{max(peaks[1]) / max(peaks[0]):.2f}x")


if __name__ == "__main__":
    run_script(main)
