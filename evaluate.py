"""Score a model on text, on conversations, on a prepared dataset, or on tasks.

python evaluate.py --ckpt=out/mine --input=FILE --json
python evaluate.py --ckpt=out/mine --tasks=piqa,hellaswag
"""

import json
import math
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

import torch
from tqdm import tqdm

from configurator import Count, configure
from model import AUTO, IGNORE, Transformer
from parts import devices
from parts.checkpoint import model_of, open_checkpoint, training_data_of
from parts.datasets import open_dataset
from parts.distributed import World
from parts.errors import UserError, command, note, printable, run_script
from parts.files import Checkpoint
from parts.memory import evaluation_rows
from parts.scoring import Scores, text_batches
from parts.shards import MEASURES_RECALL, Tokens
from parts.text import Reader, Reading
from parts.tokenizer import Tokenizer, load_tokenizer, tokenizers_match


@dataclass
class Settings(Reading):
    ckpt: str = "out/stdlib"  # a run folder, a .pt file, or a Hugging Face name or folder
    input: list | str = ""  # text or conversations, in any form that prepare.py reads
    dataset: str = ""  # or a prepared dataset; with neither, the one that the model was trained on
    split: Literal["val", "train"] = "val"  # of the dataset
    block_size: Count = 0  # tokens in a window, even beyond the model's context; 0 is the length that it was trained at
    stride: Count = 0  # tokens between windows; 0 is block_size, and less gives each token more context
    tasks: list[str] = field(default_factory=list)  # lm-eval's tasks, with commas between
    task_dir: str = ""  # a folder of further task files
    limit: Count = 0  # examples of each task; 0 takes all
    num_fewshot: Count = AUTO  # solved examples before each of a task's; follows the task's own number
    json: bool = False  # print the result as JSON
    batch_size: Count = 8  # rows in one forward pass; fewer where their logits would take much memory
    int8: bool = False  # score the weights as sample.py --int8 rounds them
    allow_changed_model: bool = False  # score the weights although this code computes other logits from them
    device: str = "auto"  # cpu, mps, cuda or cuda:N
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"  # of the matmuls

    def __post_init__(self) -> None:
        if self.batch_size < 1 or (self.input and self.dataset):
            raise ValueError("give either --input or --dataset, and a batch_size of at least 1")
        if isinstance(self.input, str) and self.input and _is_prepared(Path(self.input)):
            self.dataset, self.input = self.input, ""
        idle = {"split": "with --input"} if self.input else {entry.name: "without --input" for entry in fields(Reading)}
        if not self.tasks:
            idle |= dict.fromkeys(("task_dir", "limit", "num_fewshot"), "without --tasks")
        if not self.scores_text:
            idle |= dict.fromkeys(("split", "block_size", "stride"), "on --tasks")
        for key, reason in idle.items():
            if getattr(self, key) != getattr(Settings, key):
                raise ValueError(f"--{key} has no effect {reason}. Leave it out")

    @property
    def scores_text(self) -> bool:
        return bool(self.input or self.dataset or not self.tasks)


def _is_prepared(folder: Path) -> bool:
    return (folder / "meta.json").is_file() and any(folder.glob("train_*.bin"))


def _own_datasets(saved: Checkpoint) -> list[str]:
    """The prepared datasets that the model was trained on; none if it was imported, or trained on streams."""
    dataset = saved["settings"].get("dataset", "")
    names = [dataset] if isinstance(dataset, str) else list(dataset)
    return [name for name in names if name and not name.startswith("hf:")]


def _open_splits(cfg: Settings, saved: Checkpoint, tokenizer: Tokenizer) -> list[Tokens]:
    own = _own_datasets(saved)
    if not cfg.dataset and not own:
        raise UserError("say what to score: text with --input, a prepared dataset with --dataset, or --tasks.")
    splits, fingerprints = [], []
    for name in [cfg.dataset] if cfg.dataset else own:
        its_tokenizer, sources = open_dataset(name, tokenizer if name in own else None)
        if not tokenizers_match(its_tokenizer, tokenizer):
            raise UserError(f"{name} has another tokenizer than the model. Give its text with --input instead.")
        note(f"scoring the {cfg.split} split of {name}")
        if cfg.split == "val" and any(source.val_is_training_text for source in sources):
            note(MEASURES_RECALL)
        splits += [source.val if cfg.split == "val" else source.train for source in sources]
        fingerprints += [source.fingerprint for source in sources]
    if not cfg.dataset and "data" in saved and set(fingerprints) != set(saved["data"]["sources"]):
        raise UserError(
            f"{' and '.join(own)} no longer holds the text that the model was trained with, so that would not be the "
            "run's score. To score it as it is now, name it with --dataset."
        )
    return splits


def _warn_if_trained_on(text: Tokens, saved: Checkpoint, tokenizer: Tokenizer) -> None:
    from extras.scored_text import share_found

    trained_on: list[Tokens] = []
    datasets = training_data_of(saved)
    for name in dict.fromkeys(datasets["names"]):
        with suppress(UserError):  # The dataset need not be on this machine.
            _, sources = open_dataset(name, tokenizer)
            trained_on += [source.train for source in sources if source.fingerprint in datasets["fingerprints"]]
    if share_found(text, trained_on) >= 0.25:
        note(
            "warning: the model was trained on this text, or on much of it, so the score flatters it. "
            "Give other text, or leave out --input to score the run's validation split."
        )


def _model_for_windows(saved: Checkpoint, cfg: Settings) -> Transformer:
    """Rotary positions, windows and recurrent layers reach any length. A table of positions does not."""
    model = model_of(saved, cfg.allow_changed_model)
    if cfg.block_size <= (context := model.config.max_context):
        return model
    try:
        return model_of(saved, allow_changed_model=True, max_context=cfg.block_size)
    except UserError:
        raise UserError(
            f"this model's weights are made for {context} positions, so block_size can be no more."
        ) from None


def _score_texts(cfg: Settings, model: Transformer, texts: list[Tokens], world: World) -> dict[str, float]:
    length = cfg.block_size or model.config.block_size
    if cfg.stride > length:
        raise UserError(f"stride can be at most the length of a window, {length}, or tokens would be left out.")
    laid_out = [tokens.in_windows(length, packed=False) for tokens in texts]
    for each in laid_out:
        if each.holds_conversations:
            note(f"scoring the replies of {each.describe()}")
            if cfg.stride:
                raise UserError("a window of conversations starts where a conversation does. Leave out --stride.")
    bar = tqdm(total=sum(each.scored for each in laid_out), unit="token", unit_scale=True, disable=None, leave=False)

    rows = evaluation_rows(cfg.batch_size, length, model.config.vocab_size, world.device)
    totals = Scores(world)
    with bar, torch.no_grad():
        for tokens in laid_out:
            for batch in text_batches(tokens, length, cfg.stride or length, 0, rows, world):
                totals.add(model(batch.tokens, batch.targets), batch)
                bar.update(int((batch.targets != IGNORE).sum()))
    scores = totals.by_source().get(0)
    if not scores:
        raise UserError("there is nothing to score: the input has no token that could be predicted.")
    count = round(scores["tokens"])
    size = sum(tokens.bytes for tokens in laid_out)
    return {
        "loss": scores["loss"],
        "perplexity": math.exp(min(scores["loss"], 700)),
        "accuracy": scores["accuracy"],
        "bits_per_byte": scores["loss"] * count / math.log(2) / size,
        "tokens": count,
        "bytes": round(size),
    }


def main() -> None:
    cfg = configure(Settings)
    world = World(devices.choose_device(cfg.device))
    dtype = devices.choose_dtype(cfg.dtype, world.device)
    saved = open_checkpoint(cfg.ckpt)
    model = _model_for_windows(saved, cfg).to(world.device)
    tokenizer = load_tokenizer(**saved["tokenizer"])
    if cfg.int8:
        from extras.fast_decoding import speed_up_decoding

        speed_up_decoding(model, int8=True)

    scores: dict[str, float] = {}
    tasks: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder, devices.autocast(world.device, dtype):
        if cfg.input:
            from extras.scored_text import tokenize

            tokens = tokenize(Reader(cfg.input, cfg), tokenizer, Path(folder, "tokens.bin"))
            _warn_if_trained_on(tokens, saved, tokenizer)
            scores = _score_texts(cfg, model, [tokens], world)
        elif cfg.scores_text:
            scores = _score_texts(cfg, model, _open_splits(cfg, saved, tokenizer), world)
        if cfg.tasks:
            from extras.tasks import score_tasks

            tasks = score_tasks(
                model, tokenizer, cfg.tasks, cfg.task_dir, cfg.limit, cfg.batch_size, num_fewshot=cfg.num_fewshot
            )

    if cfg.json:
        origin = {"checkpoint": str(saved.get("file", cfg.ckpt)), "step": saved["step"] if "file" in saved else None}
        print(json.dumps(origin | scores | ({"tasks": tasks} if tasks else {})))
        return
    for key, value in scores.items():
        print(f"{key:14}{round(value, 4):,}")
    for task, metrics in tasks.items():
        print(printable(task) + ": " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
    if "progress" in saved:
        with_code = ["--with_code=True"] if saved["settings"]["variants"] else []  # which suits any of them
        note(f"to export it: {command('export', f'--ckpt={cfg.ckpt}', '--format=hf', *with_code, '--out=exported')}")


if __name__ == "__main__":
    run_script(main)
