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
    dataset: str = ""  # a prepared dataset; without this or --input, the one that the model was trained on
    split: Literal["val", "train"] = "val"  # which split of the dataset to score
    block_size: Count = 0  # tokens in a window, even beyond the model's context; 0 is the length that it was trained at
    stride: Count = 0  # tokens between window starts; 0 is block_size, and less gives each token more context
    tasks: list[str] = field(default_factory=list)  # names of lm-eval tasks, separated by commas
    task_dir: str = ""  # a folder with your own lm-eval task files
    limit: Count = 0  # how many examples of each task to score; 0 scores all
    num_fewshot: Count = AUTO  # solved examples in each prompt; follows the task's own number
    json: bool = False  # print the result as JSON
    batch_size: Count = 8  # rows in one forward pass; fewer where their logits would take much memory
    int8: bool = False  # score the weights as sample.py --int8 rounds them
    allow_changed_model: bool = False  # score the weights although this code computes other logits from them
    device: str = "auto"  # cpu, mps, cuda or cuda:N
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"  # precision of the matmuls

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        if self.input and self.dataset:
            raise ValueError("give either --input or --dataset")
        if isinstance(self.input, str) and self.input and _is_prepared(Path(self.input)):
            self.dataset = self.input
            self.input = ""

        # A setting that would be ignored is refused. `unused` maps each such setting to the reason.
        if self.input:
            unused = {"split": "with --input"}
        else:
            unused = {entry.name: "without --input" for entry in fields(Reading)}
        if not self.tasks:
            unused |= dict.fromkeys(("task_dir", "limit", "num_fewshot"), "without --tasks")
        if not self.scores_text:
            unused |= dict.fromkeys(("split", "block_size", "stride"), "on --tasks")
        for key, reason in unused.items():
            if getattr(self, key) != getattr(Settings, key):
                raise ValueError(f"--{key} has no effect {reason}. Leave it out")

    @property
    def scores_text(self) -> bool:
        return bool(self.input or self.dataset or not self.tasks)


def _is_prepared(folder: Path) -> bool:
    return (folder / "meta.json").is_file() and any(folder.glob("train_*.bin"))


def _own_datasets(saved: Checkpoint) -> list[str]:
    """The prepared datasets that the model was trained on. An imported model, or one trained on streams, has none."""
    dataset = saved["settings"].get("dataset", "")
    names = [dataset] if isinstance(dataset, str) else list(dataset)
    return [name for name in names if name and not name.startswith("hf:")]


def _open_splits(cfg: Settings, saved: Checkpoint, tokenizer: Tokenizer) -> list[Tokens]:
    """The chosen split of each source in --dataset, or else in the datasets that the model was trained on."""
    own = _own_datasets(saved)
    if not cfg.dataset and not own:
        raise UserError("say what to score: text with --input, a prepared dataset with --dataset, or --tasks.")
    names = [cfg.dataset] if cfg.dataset else own

    splits = []
    fingerprints = []
    for name in names:
        dataset_tokenizer, sources = open_dataset(name, tokenizer if name in own else None)
        if not tokenizers_match(dataset_tokenizer, tokenizer):
            raise UserError(f"{name} and the model have different tokenizers. Give its text with --input instead.")
        note(f"scoring the {cfg.split} split of {name}")
        if cfg.split == "val" and any(source.val_is_training_text for source in sources):
            note(MEASURES_RECALL)
        splits += [source.val if cfg.split == "val" else source.train for source in sources]
        fingerprints += [source.fingerprint for source in sources]

    # The run's own dataset may have been prepared again, from other text, since the model was trained.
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
            "warning: the model was trained on this text, or on much of it, so the score is too good. "
            "Give other text, or leave out --input to score the run's validation split."
        )


def _model_for_windows(saved: Checkpoint, cfg: Settings) -> Transformer:
    """Loads the model with a context that is long enough for --block_size.

    Rotary positions, sliding windows and recurrent layers work at any length. A table of positions does not.
    """
    model = model_of(saved, cfg.allow_changed_model)
    context = model.config.max_context
    if cfg.block_size <= context:
        return model
    try:
        return model_of(saved, allow_changed_model=True, max_context=cfg.block_size)
    except UserError:
        raise UserError(
            f"this model's weights are made for {context} positions. Give a --block_size of at most {context}."
        ) from None


def _score_texts(cfg: Settings, model: Transformer, texts: list[Tokens], world: World) -> dict[str, float]:
    length = cfg.block_size or model.config.block_size
    if cfg.stride > length:
        raise UserError(f"stride can be at most the length of a window, {length}, or tokens would be left out.")

    # Each conversation gets its own window. Plain text stays as it is.
    splits = [tokens.in_windows(length, packed=False) for tokens in texts]
    for tokens in splits:
        if tokens.holds_conversations:
            note(f"scoring the replies of {tokens.describe()}")
            if cfg.stride:
                raise UserError("windows of conversations cannot overlap. Leave out --stride.")

    # Run the model over every window, and add up the scores.
    expected_tokens = sum(tokens.scored for tokens in splits)
    bar = tqdm(total=expected_tokens, unit="token", unit_scale=True, disable=None, leave=False)
    rows = evaluation_rows(cfg.batch_size, length, model.config.vocab_size, world.device)
    totals = Scores(world)
    with bar, torch.no_grad():
        for tokens in splits:
            for batch in text_batches(tokens, length, cfg.stride or length, 0, rows, world):
                totals.add(model(batch.tokens, batch.targets), batch)
                bar.update(int((batch.targets != IGNORE).sum()))

    # All batches count as source 0, so its scores are the means over all texts.
    scores = totals.by_source().get(0)
    if not scores:
        raise UserError("there is nothing to score: the input has no token that could be predicted.")
    token_count = round(scores["tokens"])
    byte_count = sum(tokens.bytes for tokens in splits)
    return {
        "loss": scores["loss"],
        "perplexity": math.exp(min(scores["loss"], 700)),  # The cap keeps exp from overflowing.
        "accuracy": scores["accuracy"],
        "bits_per_byte": scores["loss"] * token_count / math.log(2) / byte_count,
        "tokens": token_count,
        "bytes": round(byte_count),
    }


def main() -> None:
    cfg = configure(Settings)

    # Load the model and its tokenizer.
    world = World(devices.choose_device(cfg.device))
    dtype = devices.choose_dtype(cfg.dtype, world.device)
    saved = open_checkpoint(cfg.ckpt)
    model = _model_for_windows(saved, cfg).to(world.device)
    tokenizer = load_tokenizer(**saved["tokenizer"])
    if cfg.int8:
        from extras.fast_decoding import speed_up_decoding

        speed_up_decoding(model, int8=True)

    # Score the text, the tasks, or both.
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

    # Print the result.
    if cfg.json:
        result: dict[str, object] = {
            "checkpoint": str(saved.get("file", cfg.ckpt)),
            "step": saved["step"] if "file" in saved else None,
            **scores,
        }
        if tasks:
            result["tasks"] = tasks
        print(json.dumps(result))
        return
    for key, value in scores.items():
        print(f"{key:14}{round(value, 4):,}")
    for task, metrics in tasks.items():
        print(printable(task) + ": " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
    if "progress" in saved:
        with_code = ["--with_code=True"] if saved["settings"]["variants"] else []  # It works for every variant.
        note(f"to export it: {command('export', f'--ckpt={cfg.ckpt}', '--format=hf', *with_code, '--out=exported')}")


if __name__ == "__main__":
    run_script(main)
