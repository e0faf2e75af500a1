"""Score a model on text or on a prepared dataset. Every token counts once, in windows of the model's context.

python evaluate.py --ckpt=out/mine --input=FILE --json
"""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from configurator import Count, configure
from parts import devices
from parts.assembly import build_model
from parts.checkpoint import open_checkpoint
from parts.data.datasets import find_dataset, open_dataset
from parts.data.encoding import encode_chunk
from parts.data.shards import Shard, Tokens, token_type
from parts.errors import UserError, note, run_script
from parts.fast_decoding import speed_up_decoding
from parts.processes import World
from parts.text.reading import Reader, Reading
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.loading import load_tokenizer
from parts.training.evaluation import score_tokens


@dataclass
class Settings(Reading):
    ckpt: str = "out/stdlib"  # a run folder, a .pt file, or a Hugging Face name or folder
    input: list | str = ""  # text, in any form that prepare.py reads
    dataset: str = ""  # or a prepared dataset; with neither, the one that the model was trained on
    split: Literal["val", "train"] = "val"  # of the dataset
    json: bool = False  # print the result as JSON
    batch_size: Count = 8  # windows in one forward pass
    int8: bool = False  # score the weights as sample.py --int8 rounds them
    device: str = "auto"  # cpu, mps, cuda or cuda:N
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"  # of the matmuls

    def __post_init__(self) -> None:
        if self.batch_size < 1 or (self.input and self.dataset):
            raise ValueError("give either --input or --dataset, and a batch_size of at least 1")


def _tokenize(cfg: Settings, tokenizer: Tokenizer, shard: Path) -> tuple[Tokens, float]:
    reader, size = Reader(cfg.input, cfg), 0
    with open(shard, "wb") as file:
        for chunk in reader.chunks():
            file.write(encode_chunk(tokenizer, chunk.text, chunk.first).data)
            size += len(chunk.text.encode())
    for reason, count in (+reader.skipped).items():
        note(f"skipped {reason}: {count:,}")
    return Tokens([Shard(shard, token_type(tokenizer.vocab_size))] if size else [], tokenizer), size


def _open_split(name: str, split: str, tokenizer: Tokenizer) -> list[tuple[Tokens, float]]:
    its_tokenizer, sources = open_dataset(name)
    if its_tokenizer.fingerprint != tokenizer.fingerprint:
        raise UserError(f"{name} has another tokenizer than the model. Give its text with --input instead.")
    return [(getattr(source, split), source.bytes[split]) for source in sources]


def main() -> None:
    cfg = configure(Settings)
    world = World(devices.choose_device(cfg.device))
    saved = open_checkpoint(cfg.ckpt)
    model, tokenizer = (
        build_model(saved["settings"], saved["model"]).to(world.device),
        load_tokenizer(**saved["tokenizer"]),
    )
    if cfg.int8:
        speed_up_decoding(model, int8=True)
    if isinstance(cfg.input, str) and Path(cfg.input, "meta.json").is_file() and cfg.input and find_dataset(cfg.input):
        cfg.dataset, cfg.input = cfg.input, ""
    datasets = cfg.dataset or saved["settings"].get("dataset", "")
    names = [datasets] if isinstance(datasets, str) else list(datasets)
    if not cfg.input and any(not name or name.startswith("hf:") for name in names):
        raise UserError("say what to score: text with --input, or a prepared dataset with --dataset.")

    with (
        tempfile.TemporaryDirectory() as folder,
        devices.autocast(world.device, devices.choose_dtype(cfg.dtype, world.device)),
    ):
        if cfg.input:
            texts = [_tokenize(cfg, tokenizer, Path(folder, "tokens.bin"))]
        else:
            texts = [text for name in names for text in _open_split(name, cfg.split, tokenizer)]
        scores = [score_tokens(model.eval(), tokens, 0, cfg.batch_size, world) for tokens, _ in texts]
    loss, correct, count = (float(sum(column)) for column in zip(*scores, strict=True))
    if not count:
        raise UserError("there is nothing to score: the text has no token that could be predicted.")
    size = round(sum(size for _, size in texts))
    result = {
        "loss": loss / count,
        "perplexity": math.exp(min(loss / count, 700)),
        "accuracy": correct / count,
        "bits_per_byte": loss / math.log(2) / size,
        "tokens": int(count),
        "bytes": size,
    }
    print(
        json.dumps(result) if cfg.json else "\n".join(f"{key:14}{round(value, 4):,}" for key, value in result.items())
    )


if __name__ == "__main__":
    run_script(main)
