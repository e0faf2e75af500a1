"""Turn text or conversations into a tokenizer and shards of tokens for train.py.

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
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from configurator import Amount, Count, configure
from parts.checkpoint import existing_tokenizer
from parts.data.datasets import open_dataset
from parts.data.encoding import Encoded, encode_all, encode_chunk
from parts.data.meta import Counts, Meta, check_content
from parts.data.survey import HoldOut, Survey
from parts.data.writer import Place, ShardWriter, unfinished_state
from parts.errors import UserError, note, printable, run_script
from parts.files import lock_folder
from parts.text.documents import Chunk, excerpt
from parts.text.reading import Reader, Reading
from parts.tokenizers import training
from parts.tokenizers.base import MAX_VOCAB, Tokenizer
from parts.tokenizers.loading import tokenizers_match


@dataclass
class Settings(Reading):
    input: list | str = ""  # a file, folder or glob (or a list), or hf:OWNER/NAME[@REVISION]; else Python's library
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
            if self.val_split:
                self.val_input = f"hf:{location}:{self.subset or subset}:{self.val_split}"


def _mention_idle_settings(cfg: Settings) -> None:
    idle = {"val_fraction": "validation text that is given"} if cfg.val_input else {}
    if cfg.tokenizer not in ("bpe", "lengthmax"):
        idle["vocab_size"] = f"--tokenizer={cfg.tokenizer}"
    if cfg.tokenizer not in training.TRAINABLE:
        idle["tokenizer_sample_mb"] = f"--tokenizer={cfg.tokenizer}"
    for key, reason in idle.items():
        if getattr(cfg, key) != getattr(Settings, key):
            note(f"warning: --{key} has no effect with {reason}")


def _open_inputs(cfg: Settings, out_dir: Path) -> list[Reader]:
    """The input, and the val_input if there is one. An unfinished dataset keeps the Hub commit that it began with."""
    commits = unfinished_state(out_dir).get("versions", {})
    readers = [Reader(cfg.input, cfg, cfg.domain_field, out_dir, commits.get(str(cfg.input), ""))]
    if cfg.val_input:
        hub = readers[0].hub
        commit = hub.commit if hub and cfg.val_split else commits.get(str(cfg.val_input), "")
        readers.append(Reader(cfg.val_input, cfg, cfg.domain_field, out_dir, commit))
    return readers


def _recipe(cfg: Settings, readers: list[Reader], tokenizer: Tokenizer | None) -> str:
    """Equal for commands that make the same dataset."""
    ignored = ["input", "val_input", "out_dir", "workers", "overwrite"]
    # Settings that came after the first release count only when they are set, so that its recipes still hold.
    later = ("format", "document", "header_line", "quotes", "special_tokens")
    ignored += [key for key in later if getattr(cfg, key) == getattr(Settings, key)]
    settings = {key: value for key, value in asdict(cfg).items() if key not in ignored}
    if tokenizer:
        settings["tokenizer"] = tokenizer.fingerprint
    return hashlib.sha256(json.dumps([settings, [r.fingerprint() for r in readers]]).encode()).hexdigest()[:32]


def _is_up_to_date(out_dir: Path, recipe: str, versions: dict[str, str], tokenizer: Tokenizer | None) -> bool:
    """Whether this command made the dataset that is there. If so, and it is damaged or outdated, that is an error."""
    try:
        meta: Meta = json.loads((out_dir / "meta.json").read_bytes())
        if meta["fingerprints"]["recipe"] != recipe:
            return False
    except (OSError, ValueError, KeyError, TypeError):
        return False
    stored, sources = open_dataset(str(out_dir.absolute()))  # names any shard that has gone missing
    if tokenizer and not tokenizers_match(stored, tokenizer):
        return False
    if tokenizer and (stored.boundary_id is None) != (tokenizer.boundary_id is None):
        return False
    for name, version in meta.get("versions", {}).items():
        if versions.get(name, version) != version:
            raise UserError(
                f"{name} has changed since {out_dir} was made from its version {version}. "
                "Go on using that dataset, or make it anew with --overwrite."
            )
    check_content(out_dir, meta)
    if "read" not in meta:
        start = sources[0].train.read(np.array([0]), 50)[0]
        note(
            f"{out_dir} has no record of the field or the Hub commit that was read. It begins "
            f"{excerpt(stored.decode(start[start >= 0]))}. If that is not your text, add --overwrite"
        )
    return True


def _train_tokenizer(cfg: Settings, survey: Survey, sample: list[str], for_conversations: bool) -> Tokenizer:
    if cfg.tokenizer == "char":
        if for_conversations:
            from parts.tokenizers.chat import TEMPLATE_TEXT

            survey.alphabet.update(TEMPLATE_TEXT)
        # One long text has no use for a boundary.
        return training.character_tokenizer(survey.alphabet, with_boundary=survey.documents > 1 or for_conversations)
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
        document = chunk.identity() if chunk.first else document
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
            in_val.add(chunk.identity())
            survey.alphabet.update(chunk.text if survey.wants_alphabet else "")
        sample = survey.training_sample(hold_out, in_val)
        tokenizer = _train_tokenizer(cfg, survey, sample, readers[0].holds_conversations)
    if readers[0].holds_conversations:
        from parts.tokenizers.chat import reply_end_ids

        reply_end_ids(tokenizer)  # refuses a tokenizer that cannot end a turn
    writer.begin(tokenizer)
    for chunk in _validation_chunks(readers):
        if bool(chunk.turns) != readers[0].holds_conversations:
            raise UserError("of --input and --val_input, one holds conversations and the other plain text.")
        encoded = encode_chunk(tokenizer, chunk, cfg.special_tokens)
        if encoded.fault:
            readers[1].reject(chunk.where, encoded.fault)
        else:
            writer.add("val", chunk, encoded)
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
    in_val = {chunk.identity() for chunk in _validation_chunks(readers) if chunk.first}
    chunks = _labelled_chunks(readers[0], HoldOut(**state["hold_out"]), in_val, state["place"])
    pause = 0.1 if sys.stderr.isatty() else 30  # a log keeps every redrawing
    done = state["place"]["offset"]
    with tqdm(total=state["chars"], initial=done, unit="char", unit_scale=True, mininterval=pause) as bar:
        for (split, place), chunk, encoded in encode_all(chunks, tokenizer, cfg.special_tokens, workers):
            if writer.finished_a_shard and place:
                state["place"] = place
                writer.save_state()
            room = cfg.max_tokens - state["train_tokens"]
            if cfg.max_tokens and split == "train" and len(encoded.tokens) > room:
                if room > 1 and not chunk.turns:  # more than a boundary fits
                    kept = encoded.tokens[:room]
                    writer.add(split, chunk._replace(text=tokenizer.decode(kept)), Encoded(kept))
                break
            if encoded.fault:
                readers[0].reject(chunk.where, encoded.fault)
            else:
                writer.add(split, chunk, encoded)
            bar.update(len(chunk.text))
    more = "conversations with different opening prompts" if readers[0].holds_conversations else "text"
    for split, way_out in (("train", "other than the validation text"), ("val", "or raise --val_fraction")):
        if writer.totals(split)["tokens"] < 2:
            raise UserError(f"the {split} split needs at least 2 tokens and has fewer. Give more {more}, {way_out}.")
    writer.seal(tokenizer)


def _summarise(meta: Meta, out_dir: Path, skipped: Counter[str]) -> None:
    rows: dict[str, Counts] = dict(meta["splits"])
    for name, domain in meta["domains"].items():
        if name:
            rows |= {f"train {printable(name)}": domain["train"], f"val {printable(name)}": domain["val"]}
    unit = "conversation" if meta.get("replies") else "document"
    for name, counts in rows.items():
        documents, tokens = counts["documents"], counts["tokens"]
        print(
            f"{name}: {documents:,} {unit}s, {tokens:,} tokens, {counts['bytes'] / max(1, tokens):.2f} bytes a "
            f"token, mean {unit} length {tokens / max(1, documents):,.0f} tokens"
        )
    print(f"vocabulary: {meta['vocab_size']:,} ids, {meta['vocab_used'] / meta['vocab_size']:.1%} of them used")
    for name, version in meta.get("versions", {}).items():
        print(f"{name} was read at version {version}")
    for reason, count in skipped.items():
        print(f"skipped {reason}: {count:,}")
    run_dir = Path("out") / out_dir.resolve().name
    print("ready to train:", shlex.join(["python", "train.py", f"--dataset={out_dir}", f"--out_dir={run_dir}"]))


def main() -> None:
    cfg = configure(Settings)
    out_dir = Path(cfg.out_dir).expanduser()
    if not cfg.input:
        note("no --input given: using the source of Python's standard library, a file a document")
    _mention_idle_settings(cfg)
    readers = _open_inputs(cfg, out_dir)
    is_trained_here = cfg.tokenizer in training.TRAINABLE
    tokenizer = None if is_trained_here else existing_tokenizer(cfg.tokenizer)
    recipe = _recipe(cfg, readers, tokenizer)
    versions = {reader.hub.name: reader.hub.version() for reader in readers if reader.hub}
    if not cfg.overwrite and _is_up_to_date(out_dir, recipe, versions, tokenizer):
        return print(f"{out_dir} is up to date")

    with (
        lock_folder(out_dir),
        closing(ShardWriter(out_dir, recipe, versions, cfg.shard_tokens, cfg.overwrite)) as writer,
    ):
        for name, reader in zip(("input", "val_input"), readers, strict=False):
            reader.layouts = writer.state.setdefault("read", {}).setdefault(name, [])
        if "place" not in writer.state:
            _write_shards(cfg, readers, _begin(cfg, readers, tokenizer, writer), writer)
        elif "meta" not in writer.state:  # with it, only moving into place was left to do
            note(f"continuing from the last finished shard, after {writer.state['train_tokens']:,} training tokens")
            note("the summary will count skipped records from the present file on")
            _write_shards(cfg, readers, writer.resume(), writer)
        _summarise(writer.publish(), out_dir, sum((reader.skipped for reader in readers), Counter()))


if __name__ == "__main__":
    run_script(main)
