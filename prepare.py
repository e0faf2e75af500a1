"""Turn text into a tokenizer and shards of tokens for train.py.

python prepare.py --input=FILE|FOLDER|GLOB|hf:OWNER/NAME --out_dir=data/mine
"""

import hashlib
import json
import math
import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from configurator import Amount, Count, configure
from parts.data import tokenizer_sources
from parts.data.datasets import open_dataset
from parts.data.encoding import encode_all, encode_chunk
from parts.data.survey import HoldOut, Survey
from parts.data.writer import Counts, Meta, Place, ShardWriter, check_content
from parts.errors import UserError, note, printable, run_script
from parts.files import lock_folder
from parts.text.documents import Chunk, content_hash
from parts.text.reading import Reader, Reading
from parts.tokenizers import training
from parts.tokenizers.base import MAX_VOCAB, Tokenizer


@dataclass
class Settings(Reading):
    input: list | str = ""  # a file, folder or glob (or a list), or hf:OWNER/NAME; by default Python's own library
    out_dir: str = "data/stdlib"  # where the dataset goes
    val_input: list | str = ""  # validation text; without it, part of the input is held out
    val_fraction: Amount = 0.01  # how much is held out
    tokenizer: str = "bpe"  # bpe, char, lengthmax; or that of a .model file, a dataset, a run or a Hugging Face model
    vocab_size: Count = 4096  # for bpe and lengthmax
    tokenizer_sample_mb: Amount = 20.0  # they learn from about this much of the training text
    domain_field: str = ""  # a field of the records; each of its values becomes a source of its own
    subset: str = ""  # of an hf: input
    split: str = ""  # of an hf: input; train if not given
    val_split: str = ""  # the split of an hf: input to use for validation
    max_tokens: Count = 0  # stop at this many training tokens; 0 takes all
    shard_tokens: Count = 100_000_000  # tokens in a shard; an interrupted run goes on from the last one finished
    workers: Count = 0  # processes that tokenize; 0 is one a core
    overwrite: bool = False  # replace the dataset in out_dir

    def __post_init__(self) -> None:
        if not training.MIN_VOCAB <= self.vocab_size <= MAX_VOCAB and self.tokenizer in ("bpe", "lengthmax"):
            raise ValueError(f"vocab_size must be from {training.MIN_VOCAB} (all bytes) to {MAX_VOCAB} (uint16)")
        if not (0 < self.val_fraction < 1 or self.val_input or self.val_split):
            raise ValueError("val_fraction must lie between 0 and 1, unless --val_input is given")
        if not (self.shard_tokens and self.tokenizer_sample_mb):
            raise ValueError("shard_tokens and tokenizer_sample_mb must be above 0")
        if self.subset or self.split or self.val_split:
            if not str(self.input).startswith("hf:") or (self.val_split and self.val_input):
                raise ValueError(
                    "subset, split and val_split go with --input=hf:OWNER/NAME, and val_split replaces val_input"
                )
            from parts.text.hub import parse_name

            location, subset, split = parse_name(str(self.input))
            self.input = f"hf:{location}:{self.subset or subset}:{self.split or split}"
            self.val_input = (
                f"hf:{location}:{self.subset or subset}:{self.val_split}" if self.val_split else self.val_input
            )


def _recipe(cfg: Settings, readers: list[Reader], tokenizer: Tokenizer | None) -> str:
    """Equal for commands that make the same dataset."""
    ignored = ("input", "val_input", "out_dir", "workers", "overwrite")
    settings = {key: value for key, value in asdict(cfg).items() if key not in ignored}
    settings |= {"tokenizer": tokenizer.fingerprint} if tokenizer else {}
    return hashlib.sha256(json.dumps([settings, [r.fingerprint() for r in readers]]).encode()).hexdigest()[:32]


def _made_before(out_dir: Path, recipe: str) -> Meta | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        meta = json.loads((out_dir / "meta.json").read_bytes())
        if meta["fingerprints"]["recipe"] == recipe:
            return meta
    return None


def _train_tokenizer(cfg: Settings, survey: Survey, sample: list[str]) -> Tokenizer:
    if cfg.tokenizer == "char":  # one long text has no use for a boundary
        return training.character_tokenizer(survey.alphabet, with_boundary=survey.documents > 1)
    note(f"training a {cfg.tokenizer} tokenizer on {sum(map(len, sample)):,} characters")
    if cfg.tokenizer == "bpe":
        tokenizer = training.train_bpe(sample, cfg.vocab_size)
    else:
        from parts.tokenizers.lengthmax import train_lengthmax

        tokenizer = train_lengthmax(sample, cfg.vocab_size)
    if tokenizer.vocab_size < cfg.vocab_size:
        note(f"the text is too small for {cfg.vocab_size:,} ids: the vocabulary shrinks to {tokenizer.vocab_size:,}")
    return tokenizer


def _labelled_chunks(
    reader: Reader, hold_out: HoldOut, in_val: set[int], place: Place
) -> Iterator[tuple[tuple[str, Place | None], Chunk]]:
    """The input's chunks, each labelled with its split and with the place from which reading would give it again."""
    offset, document, repeats = place["offset"], place["document"], place["repeats"]
    for chunk in reader.chunks(place["bookmark"]):
        here = Place(bookmark=chunk.bookmark, offset=offset, document=document, repeats=repeats)
        document = content_hash(chunk.text) if chunk.first else document
        if document in in_val:
            repeats += chunk.first
        else:
            for index, (split, part) in enumerate(hold_out.cut(chunk, offset)):
                yield ("val" if hold_out.takes(document) else split, None if index else here), part
        offset += len(chunk.text)
    reader.skipped["training documents that are also validation documents"] += repeats


def _begin(cfg: Settings, readers: list[Reader], tokenizer: Tokenizer | None, writer: ShardWriter) -> Tokenizer:
    """Survey the input, settle the tokenizer and what is held out, and write the --val_input if there is one."""
    survey = Survey(int(cfg.tokenizer_sample_mb * 1e6), wants_alphabet=cfg.tokenizer == "char")
    cap = cfg.max_tokens or math.inf
    limit = min(16 * cap, survey.sample_chars if readers[0].hub else math.inf)  # a download is not read twice
    reading = tqdm(readers[0].chunks(), "reading", unit=" chunks", disable=None, leave=False)
    hold_out = survey.read(reading, 0 if cfg.val_input else cfg.val_fraction, limit, sure_to_use=cap)
    if any(hold_out.tail):
        note("with so few documents, the end of the text is held out for validation")
    if tokenizer is None:
        in_val = set()
        for chunk in _validation_chunks(readers):
            in_val.add(content_hash(chunk.text))
            survey.alphabet.update(chunk.text if survey.wants_alphabet else "")
        tokenizer = _train_tokenizer(cfg, survey, survey.training_sample(hold_out, in_val))
    writer.begin(tokenizer)
    for chunk in _validation_chunks(readers):
        writer.add("val", chunk, encode_chunk(tokenizer, chunk.text, chunk.first))
    writer.state["hold_out"] = asdict(hold_out)
    writer.state["chars"] = survey.chars if survey.complete else None
    writer.state["place"] = Place(bookmark=None, offset=0, document=0, repeats=0)
    return tokenizer


def _validation_chunks(readers: list[Reader]) -> Iterator[Chunk]:
    return (chunk for reader in readers[1:] for chunk in reader.chunks())


def _write_shards(cfg: Settings, readers: list[Reader], tokenizer: Tokenizer, writer: ShardWriter) -> None:
    state = writer.state
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = cfg.workers or min(cores, 1 + (state["chars"] or 10**9) // 4_000_000)  # each takes a moment to start
    in_val = {content_hash(chunk.text) for chunk in _validation_chunks(readers) if chunk.first}
    chunks = _labelled_chunks(readers[0], HoldOut(**state["hold_out"]), in_val, state["place"])
    done, pause = state["place"]["offset"], 0.1 if sys.stderr.isatty() else 30  # a log keeps every redrawing
    with tqdm(total=state["chars"], initial=done, unit="char", unit_scale=True, mininterval=pause) as bar:
        for (split, place), chunk, tokens in encode_all(chunks, tokenizer, workers):
            if writer.finished_a_shard and place:
                state["place"] = place
                writer.save_state()
            room = cfg.max_tokens - state["train_tokens"]
            if cfg.max_tokens and split == "train" and len(tokens) > room:
                if room > 1:  # more than a boundary
                    writer.add(split, chunk._replace(text=tokenizer.decode(tokens[:room])), tokens[:room])
                break
            writer.add(split, chunk, tokens)
            bar.update(len(chunk.text))
    for split, way_out in (("train", "other than the validation text"), ("val", "or raise --val_fraction")):
        if writer.totals(split)["tokens"] < 2:
            raise UserError(f"the {split} split needs at least 2 tokens and has fewer. Give more text, {way_out}.")
    writer.seal(tokenizer)


def _summarise(meta: Meta, out_dir: Path, skipped: Counter[str]) -> None:
    rows: dict[str, Counts] = dict(meta["splits"])
    for name, domain in meta["domains"].items():
        if name:
            rows |= {f"train {printable(name)}": domain["train"], f"val {printable(name)}": domain["val"]}
    for name, counts in rows.items():
        documents, tokens = counts["documents"], counts["tokens"]
        print(
            f"{name}: {documents:,} documents, {tokens:,} tokens, {counts['bytes'] / max(1, tokens):.2f} bytes a "
            f"token, mean document length {tokens / max(1, documents):,.0f} tokens"
        )
    print(f"vocabulary: {meta['vocab_size']:,} ids, {meta['vocab_used'] / meta['vocab_size']:.1%} of them used")
    for reason, count in skipped.items():
        print(f"skipped {reason}: {count:,}")
    run_dir = Path("out") / out_dir.resolve().name
    print(
        f"ready to train: python train.py --dataset={shlex.quote(str(out_dir))} --out_dir={shlex.quote(str(run_dir))}"
    )


def main() -> None:
    cfg = configure(Settings)
    out_dir = Path(cfg.out_dir).expanduser()
    if not cfg.input:
        note("no --input given: using the source of Python's standard library, a file a document")
    readers = [Reader(name, cfg, cfg.domain_field, out_dir) for name in [cfg.input, *filter(None, [cfg.val_input])]]
    trained = cfg.tokenizer in tokenizer_sources.TRAINABLE
    tokenizer = None if trained else tokenizer_sources.existing_tokenizer(cfg.tokenizer)
    recipe = _recipe(cfg, readers, tokenizer)
    if not cfg.overwrite and (meta := _made_before(out_dir, recipe)):
        open_dataset(str(out_dir.absolute()))  # names any shard that has gone missing
        check_content(out_dir, meta)
        return print(f"{out_dir} is up to date")

    with lock_folder(out_dir), closing(ShardWriter(out_dir, recipe, cfg.shard_tokens, cfg.overwrite)) as writer:
        if "place" not in writer.state:
            _write_shards(cfg, readers, _begin(cfg, readers, tokenizer, writer), writer)
        elif "meta" not in writer.state:  # with it, only moving into place was left to do
            note(f"continuing from the last finished shard, after {writer.state['train_tokens']:,} training tokens")
            note("the summary will count skipped records from the present file on")
            _write_shards(cfg, readers, writer.resume(), writer)
        _summarise(writer.publish(), out_dir, sum((reader.skipped for reader in readers), Counter()))


if __name__ == "__main__":
    run_script(main)
