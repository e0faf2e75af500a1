"""What a sliding window saves: training speed and memory at a short and a long context, for equal tokens a step."""

import tempfile
from dataclasses import dataclass

from bench.running import print_row, require_text, run, time_training
from configurator import Count, configure
from parts.errors import run_script


@dataclass
class Settings:
    input: str = ""  # any text
    window: Count = 256  # tokens
    dtype: str = "float32"  # of the matmuls


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input)
    with tempfile.TemporaryDirectory() as folder:
        run("prepare.py", input=cfg.input, out_dir=f"{folder}/data", vocab_size=512)
        print_row("context", "window", "tokens/s", "peak GB", header=True)
        for context, window in ((256, 0), (2560, 0), (2560, cfg.window)):
            shape = {"block_size": context, "window": window, "batch_size": 5120 // context, "dtype": cfg.dtype}
            speed, memory = time_training(shape | {"dataset": f"{folder}/data", "max_iters": 12})
            print_row(context, window or "none", f"{speed:,.0f}", f"{memory:.2f}")


if __name__ == "__main__":
    run_script(main)
