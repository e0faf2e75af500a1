"""Write text with a trained model. Only the samples go to standard output.

python sample.py --ckpt=out/mine --start="Once upon a time"
"""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from configurator import Count, configure
from parts import devices
from parts.checkpoint import load_model
from parts.errors import UserError, note, run_script
from parts.fast_decoding import speed_up_decoding
from parts.generation import Generator
from parts.sampling import Sampling


@dataclass
class Settings(Sampling):
    ckpt: str = "out/stdlib"  # a run folder, a .pt file, or a Hugging Face name or folder
    start: str = ""  # the prompt, or FILE:path to read it from a file
    num_samples: Count = 1  # computed together, as one batch
    max_new_tokens: Count = 256  # in each sample
    stop_at_end: bool = True  # end a sample where its document ends
    seed: Count = 1337  # the same seed gives the same samples
    interactive: bool = False  # continue line after line from standard input
    speculative: bool = True  # let a model that can draft tokens do so; the text is the same
    int8: bool = False  # round the weights to 8 bits: often faster on a CPU, slightly worse
    compile: bool = False  # torch.compile: faster, after a wait that only long or many samples repay
    device: str = "auto"  # cpu, mps, cuda or cuda:N
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"  # of the matmuls

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_samples < 1:
            raise ValueError("num_samples must be at least 1")


def _read_prompt(start: str) -> str:
    try:
        text = Path(start[5:]).expanduser().read_text("utf-8-sig") if start.startswith("FILE:") else start
        return text.encode().decode()
    except UnicodeError:
        raise UserError("the prompt is not valid UTF-8. Save it in that encoding.") from None


def _print_samples(generator: Generator, prompt: str, cfg: Settings) -> None:
    """The first sample appears as it is written, the others once they are done."""
    generator.ingest(prompt)
    print(prompt, end="", flush=True)
    began, steps = time.perf_counter(), []
    for texts in generator.stream(cfg.max_new_tokens, cfg.stop_at_end):
        print(texts[0], end="", flush=True)
        steps.append(texts)
    print()
    for row in range(1, generator.rows):
        print("-" * 40, prompt + "".join(texts[row] for texts in steps), sep="\n")
    sys.stdout.flush()
    drafts = f", {generator.accepted / generator.drafted:.0%} of drafted tokens accepted" if generator.drafted else ""
    note(f"[{len(steps)} tokens, {len(steps) / (time.perf_counter() - began):.0f} a second{drafts}]")


def _converse(generator: Generator, cfg: Settings) -> None:
    note("Each line continues the text. /reset starts afresh, /save and /restore keep a place, /quit leaves.")
    saved = generator.state()
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        command = line.strip()
        if not line or command == "/quit":
            return
        if command == "/reset":
            generator.reset()
        elif command == "/save":
            saved = generator.state()
        elif command == "/restore":
            generator.restore(saved)
        else:
            try:
                _print_samples(generator, line.removesuffix("\n"), cfg)
            except UserError as error:
                note(f"error: {error}")


def main() -> None:
    cfg = configure(Settings)
    prompt, device = _read_prompt(cfg.start), devices.choose_device(cfg.device)
    model, tokenizer = load_model(cfg.ckpt, device)
    speed_up_decoding(model, cfg.int8, cfg.compile)
    generator = Generator(model, tokenizer, cfg, rows=cfg.num_samples, seed=cfg.seed, speculative=cfg.speculative)
    if len(tokenizer.encode(prompt)) > model.config.block_size:
        note(f"the prompt is longer than the context: the model sees its last {model.config.block_size} tokens")
    with devices.autocast(device, devices.choose_dtype(cfg.dtype, device)):
        if cfg.interactive:
            generator.ingest(prompt)
            _converse(generator, cfg)
        else:
            _print_samples(generator, prompt or "\n" * (tokenizer.boundary_id is None and generator.knows_newline), cfg)


if __name__ == "__main__":
    run_script(main)
