"""Full attention, a sliding window and the state-space hybrid: training speed and memory as the context grows."""

import tempfile
from dataclasses import dataclass, field

from bench.running import print_row, require_text, run, time_training
from configurator import Count, configure
from parts.errors import run_script


@dataclass
class Settings:
    input: str = ""  # any text
    window: Count = 256  # tokens
    dtype: str = "float32"  # of the matmuls
    contexts: list[int] = field(default_factory=lambda: [256, 2560, 16384])  # a step has 5,120 tokens, or one row


def main() -> None:
    cfg = configure(Settings)
    require_text(cfg.input)
    models: dict[str, dict[str, object]] = {
        "attention": {},
        "window": {"window": cfg.window},
        "ssm": {"window": cfg.window, "variants": "ssm"},
    }
    with tempfile.TemporaryDirectory() as folder:
        run("prepare.py", input=cfg.input, out_dir=f"{folder}/data", vocab_size=512)
        print_row("context", "model", "tokens/s", "peak GB", header=True)
        for context in cfg.contexts:
            common = {"dataset": f"{folder}/data", "dtype": cfg.dtype, "max_iters": 3 if context > 5120 else 8}
            for name, model in models.items():
                if name != "window" or cfg.window < context:
                    shape = {"block_size": context, "batch_size": max(1, 5120 // context)}
                    speed, memory, _ = time_training({**common, **shape, **model}, untimed_steps=1)
                    print_row(context, name, f"{speed:,.0f}", f"{memory:.2f}")


if __name__ == "__main__":
    run_script(main)
