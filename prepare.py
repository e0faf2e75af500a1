"""Turn text or conversations into a tokenizer and shards of tokens for train.py.

python prepare.py --input=FILE|FOLDER|GLOB|hf:OWNER/NAME --out_dir=data/mine
"""

import ast
import copy
import hashlib
import inspect
import json
import math
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from configurator import Amount, Count, configure
from parts import vocabulary
from parts.datasets import open_dataset
from parts.documents import Chunk
from parts.encoding import Encoded, encode_all, encode_chunk
from parts.errors import UserError, command, note, printable, run_script
from parts.files import lock_folder
from parts.holdout import DEFAULT_FRACTION, Copies, Document, HoldOut, Survey, divide
from parts.hub import parse_name
from parts.inputs import format_by_name
from parts.text import Reader, Reading
from parts.tokenizer import MAX_VOCAB, Tokenizer, tokenizers_match
from parts.writer import (
    DATASET_FILE,
    Counts,
    Meta,
    Place,
    ShardWriter,
    check_content,
    hash_files,
    unfinished_state,
)


@dataclass
class Settings(Reading):
    input: list | str = ""  # a file, folder or glob (or a list), or hf:OWNER/NAME[@REVISION]; else Python's library
    out_dir: str = "data/stdlib"  # where the dataset goes
    val_input: list | str = ""  # validation text; without it, part of the input is held out
    val_fraction: Amount | None = None  # how much is held out; 0.01 if not given, and more of a very short text
    tokenizer: str = "bpe"  # bpe, char, lengthmax; or that of a .model file, a dataset, a run or a Hugging Face model
    vocab_size: Count | None = None  # for bpe and lengthmax; if not given, what the text can teach, up to 8192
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
        is_sized = self.vocab_size is not None and self.tokenizer in ("bpe", "lengthmax")
        if is_sized and not vocabulary.MIN_VOCAB <= (self.vocab_size or 0) <= MAX_VOCAB:
            raise ValueError(f"vocab_size must be from {vocabulary.MIN_VOCAB} (all bytes) to {MAX_VOCAB} (uint16)")
        if not (self.val_fraction is None or 0 < self.val_fraction < 1 or self.val_input or self.val_split):
            raise ValueError("val_fraction must lie between 0 and 1, unless --val_input is given")
        if not (self.shard_tokens and self.tokenizer_sample_mb):
            raise ValueError("shard_tokens and tokenizer_sample_mb must be above 0")
        if self.subset or self.split or self.val_split:
            if not str(self.input).startswith("hf:") or (self.val_split and self.val_input):
                raise ValueError(
                    "subset, split and val_split go with --input=hf:OWNER/NAME, and val_split replaces val_input"
                )
            location, subset, split = parse_name(str(self.input))
            self.input = f"hf:{location}:{self.subset or subset}:{self.split or split}"
            if self.val_split:
                self.val_input = f"hf:{location}:{self.subset or subset}:{self.val_split}"


def _mention_idle_settings(cfg: Settings) -> None:
    idle = {"val_fraction": "validation text that is given"} if cfg.val_input else {}
    if cfg.tokenizer not in ("bpe", "lengthmax"):
        idle["vocab_size"] = f"--tokenizer={cfg.tokenizer}"
    if cfg.tokenizer not in vocabulary.TRAINABLE:
        idle["tokenizer_sample_mb"] = f"--tokenizer={cfg.tokenizer}"
    for key, reason in idle.items():
        if getattr(cfg, key) != getattr(Settings, key):
            note(f"warning: --{key} has no effect with {reason}")


def _standard_library() -> list[Path]:
    left_out = {"test", "tests", "idle_test", "site-packages", "dist-packages"}
    paths = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - left_out)
        paths += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return paths


def _open_inputs(cfg: Settings, out_dir: Path) -> list[Reader]:
    """The input, and the val_input if there is one. An unfinished dataset keeps the Hub commit that it began with."""
    commits = unfinished_state(out_dir).get("versions", {})
    outputs = {path.resolve() for path in out_dir.glob("*") if DATASET_FILE.fullmatch(path.name)}
    readers = [Reader(cfg.input or _standard_library(), cfg, "train", commits.get(str(cfg.input), ""), outputs)]
    if cfg.val_input:
        hub = readers[0].hub
        commit = hub.commit if hub and cfg.val_split else commits.get(str(cfg.val_input), "")
        readers.append(Reader(cfg.val_input, cfg, "", commit, outputs))
        readers[1].unseen = set()  # a rare field need not be in both
    for reader in readers:
        reader.domain_field = cfg.domain_field
    cfg.check_used_by(*readers)
    return readers


def _recipes(cfg: Settings, readers: list[Reader], tokenizer: Tokenizer | None) -> list[str]:
    """A hash that is equal for commands that make the same dataset. A second is for one made with the usual sizes."""
    inputs = []
    for reader in readers:
        paths = [] if reader.hub else [file.path for file in reader.files]
        inputs.append(hash_files(repr((reader.hub and reader.hub.name, list(map(format_by_name, paths)))), paths))
    ignored = ["input", "val_input", "out_dir", "workers", "overwrite", "read"]
    # These count only when they are set. List a new setting here, and the datasets that exist stay up to date.
    optional = ("prompt_field", "reply_field", "format", "document", "header_line", "quotes", "special_tokens")
    ignored += [key for key in optional if getattr(cfg, key) == getattr(Settings, key)]
    settings = {key: value for key, value in vars(cfg).items() if key not in ignored}
    if tokenizer:
        settings["tokenizer"] = tokenizer.fingerprint
    if cfg.read:
        settings["read"] = _code_of(cfg.read)
    usual = {"vocab_size": 4096, "val_fraction": DEFAULT_FRACTION}  # what released datasets recorded for no flag
    filled = settings | {key: value for key, value in usual.items() if settings[key] is None}
    return [hashlib.sha256(json.dumps([each, inputs]).encode()).hexdigest()[:32] for each in (settings, filled)]


def _code_of(read: Callable) -> str:
    """The file that defines `read`, without its comments and the settings that no code in it uses."""
    tree = ast.parse(Path(inspect.getfile(inspect.unwrap(read))).read_bytes())
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}

    def is_setting(line: ast.stmt) -> bool:
        targets = line.targets if isinstance(line, ast.Assign) else [line]
        return all(isinstance(target, ast.Name) and target.id not in {"read", *used} for target in targets)

    return "\n".join(ast.unparse(line) for line in tree.body if not is_setting(line))


def _is_up_to_date(out_dir: Path, recipes: list[str], versions: dict[str, str], tokenizer: Tokenizer | None) -> bool:
    """Whether this command made the dataset that is there. If so, and it is damaged or outdated, that is an error."""
    try:
        meta: Meta = json.loads((out_dir / "meta.json").read_bytes())
        if meta["fingerprints"]["recipe"] not in recipes:
            return False
    except (OSError, ValueError, KeyError, TypeError):
        return False
    stored = open_dataset(str(out_dir.absolute()))[0]  # names any shard that has gone missing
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
    return True


def _train_tokenizer(cfg: Settings, survey: Survey, sample: list[str], for_conversations: bool) -> Tokenizer:
    if cfg.tokenizer == "char":
        alphabet = set(survey.alphabet)
        if for_conversations:
            from extras.chat.template import TEMPLATE_TEXT

            alphabet.update(TEMPLATE_TEXT)
        # One long text has no use for a boundary.
        return vocabulary.character_tokenizer(alphabet, with_boundary=survey.documents > 1 or for_conversations)
    note(f"training a {cfg.tokenizer} tokenizer on {sum(map(len, sample)):,} characters")
    train = vocabulary.train_bpe
    if cfg.tokenizer == "lengthmax":
        from extras.lengthmax import train_lengthmax

        train = train_lengthmax
    if cfg.vocab_size is None:
        return vocabulary.sized_to_text(train, sample, min(survey.chars, 4 * cfg.max_tokens or math.inf))
    tokenizer = train(sample, cfg.vocab_size)
    if tokenizer.vocab_size < cfg.vocab_size:
        note(f"the text is too small for {cfg.vocab_size:,} ids: the vocabulary shrinks to {tokenizer.vocab_size:,}")
    return tokenizer


def _given_validation(readers: list[Reader], writer: ShardWriter) -> Reader | None:
    """The --val_input, or else the input's own validation split."""
    if readers[1:] or not writer.state["with_validation"]:
        return readers[1] if readers[1:] else None
    own = copy.copy(readers[0])
    own.split, own.parts, own.skipped_files = "val", writer.state["with_validation"], Counter()
    return own


def _begin(cfg: Settings, readers: list[Reader], tokenizer: Tokenizer | None, writer: ShardWriter) -> Tokenizer:
    """Survey the input, settle the tokenizer and what is held out, and write any validation text that is given."""
    reader, state = readers[0], writer.state
    sample_chars, cap = int(cfg.tokenizer_sample_mb * 1e6), cfg.max_tokens or math.inf
    limit = min(16 * cap, sample_chars if reader.hub else math.inf)  # a download is not read twice
    reading = tqdm(reader.chunks(), "reading", unit=" chunks", disable=None, leave=False)
    survey = Survey(reading, sample_chars, limit, sure_to_use=cap, alphabet=cfg.tokenizer == "char")
    if not survey.chars:
        reasons = "".join(f" Skipped {reason}: {count:,}." for reason, count in (+reader.skipped).items())
        raise UserError(f"the input holds no text to train on.{reasons}")
    state["with_validation"] = sorted(reader.with_validation)
    given = _given_validation(readers, writer)
    if given and not readers[1:]:
        note(f"the input has its own validation split, in {given.files[given.parts[0]].path}")
        if cfg.val_fraction is not None:
            note("warning: --val_fraction has no effect with validation text that is given")
    state["hold_out"] = {} if given else asdict(survey.hold_out(cfg.val_fraction))
    if tokenizer is None:
        for chunk in given.chunks() if given and cfg.tokenizer == "char" else ():
            survey.alphabet.update(chunk.text)
        sample = survey.training_sample(Copies(given.chunks()) if given else HoldOut(**state["hold_out"]))
        tokenizer = _train_tokenizer(cfg, survey, sample, reader.holds_conversations)
    if reader.holds_conversations:
        from extras.chat.template import reply_end_ids

        reply_end_ids(tokenizer)  # refuses a tokenizer that cannot end a turn
    elif tokenizer.boundary_id is None and survey.documents > 1:
        note(
            "warning: the tokenizer has no special token to put between documents, so they run together. "
            "To keep them apart, end each with a line break, or let prepare.py train a tokenizer."
        )
    writer.begin(tokenizer)
    if given:
        for chunk in given.chunks():
            if bool(chunk.turns) != reader.holds_conversations:
                raise UserError("of --input and --val_input, one holds conversations and the other plain text.")
            _add(writer, given, "val", chunk, encode_chunk(tokenizer, chunk, cfg.special_tokens))
        reader.skipped_files.update({f"in validation, {reason}": n for reason, n in (+given.skipped).items()})
    state["chars"] = survey.chars if survey.complete else None
    state["place"] = Place(bookmark=None, chars=0, document=[0, 0], offset=0, copies=[0, 0])
    return tokenizer


def _add(writer: ShardWriter, reader: Reader, split: str, chunk: Chunk, encoded: Encoded) -> None:
    if encoded.fault:
        reader.reject(chunk.where, encoded.fault)
    else:
        writer.add(split, chunk, encoded)


def _labelled_chunks(
    reader: Reader, set_aside: HoldOut | Copies, place: Place
) -> Iterator[tuple[tuple[str, Place | None], Chunk]]:
    """The input's chunks, each labelled with its split and with the place from which reading would give it again."""
    chars, document, offset, copies = place["chars"], Document(*place["document"]), place["offset"], place["copies"]
    for chunk in reader.chunks(place["bookmark"]):
        if chunk.first:
            document, offset = Document.of(chunk), 0
        here = Place(bookmark=chunk.bookmark, chars=chars, document=list(document), offset=offset, copies=copies)
        for index, (is_aside, part) in enumerate(divide(chunk, set_aside.spans(chunk.text, document, offset))):
            if is_aside and isinstance(set_aside, Copies):
                copies = [copies[0] + part.first, copies[1] + len(part.text)]
            else:
                yield ("val" if is_aside else "train", None if index else here), part
        chars, offset = chars + len(chunk.text), offset + len(chunk.text)
    reader.skipped[f"copies of validation text in training, of {copies[1]:,} characters in all"] += copies[0]


def _write_shards(cfg: Settings, readers: list[Reader], tokenizer: Tokenizer, writer: ShardWriter) -> None:
    state = writer.state
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = cfg.workers or min(cores, 1 + (state["chars"] or 10**9) // 4_000_000)  # each takes a moment to start
    given = _given_validation(readers, writer)
    set_aside = Copies(given.chunks()) if given else HoldOut(**state["hold_out"])
    chunks = _labelled_chunks(readers[0], set_aside, state["place"])
    pause = 0.1 if sys.stderr.isatty() else 30  # a log keeps every redrawing
    done = state["place"]["chars"]
    bar = tqdm(
        total=state["chars"], initial=done, unit="char", unit_scale=True, mininterval=pause, delay=pause, leave=False
    )
    with bar:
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
            _add(writer, readers[0], split, chunk, encoded)
            bar.update(len(chunk.text))
    more = "conversations with different prompts" if readers[0].holds_conversations else "text"
    for split, way_out in (("train", "other than the validation text"), ("val", "or raise --val_fraction")):
        if writer.totals(split)["tokens"] < 2:
            raise UserError(f"the {split} split needs at least 2 tokens and has fewer. Give more {more}, {way_out}.")
    writer.seal(tokenizer)


def _summarise(meta: Meta, out_dir: Path, skipped: Counter[str]) -> None:
    rows: dict[str, Counts] = dict(meta["splits"])
    for name, domain in meta["domains"].items():
        if name:
            rows |= {f"train {printable(name)}": domain["train"], f"val {printable(name)}": domain["val"]}
    unit = "conversation" if meta["replies"] else "document"
    for name, counts in rows.items():
        documents, tokens = counts["documents"], counts["tokens"]
        print(
            f"{name}: {documents:,} {unit}s, {tokens:,} tokens ({tokens / max(1, documents):,.0f} in each), "
            f"{counts['bytes'] / max(1, tokens):.2f} bytes a token"
        )
    print(f"vocabulary: {meta['vocab_size']:,} ids, {meta['vocab_used'] / meta['vocab_size']:.1%} of them used")
    for name, version in meta["versions"].items():
        print(f"{name} was read at version {version}")
    for reason, count in skipped.items():
        print(f"skipped {reason}: {count:,}")
    print(_next_step(out_dir))


def _next_step(out_dir: Path) -> str:
    run_dir = Path("out") / out_dir.resolve().name
    return f"to train: {command('train', f'--dataset={out_dir}', f'--out_dir={run_dir}', '--budget_minutes=3')}"


def main() -> None:
    cfg = configure(Settings)
    out_dir = Path(cfg.out_dir).expanduser()
    if not cfg.input:
        note("no --input given: using the source of Python's standard library, a file a document")
    _mention_idle_settings(cfg)
    readers = _open_inputs(cfg, out_dir)
    tokenizer = None
    if cfg.tokenizer not in vocabulary.TRAINABLE:
        from parts.checkpoint import existing_tokenizer  # with torch, which would triple each worker's memory

        tokenizer = existing_tokenizer(cfg.tokenizer)
    recipes = _recipes(cfg, readers, tokenizer)
    hubs = [reader.hub for reader in readers if reader.hub]
    versions = {hub.name: hub.commit or hash_files("", hub.local_files) for hub in hubs}  # a folder has no commit
    if not cfg.overwrite and _is_up_to_date(out_dir, recipes, versions, tokenizer):
        return print(f"{out_dir} is up to date\n{_next_step(out_dir)}")

    with (
        lock_folder(out_dir),
        closing(ShardWriter(out_dir, recipes[0], versions, cfg.shard_tokens, cfg.overwrite)) as writer,
    ):
        for name, reader in zip(("input", "val_input"), readers, strict=False):
            reader.layouts = writer.state.setdefault("read", {}).setdefault(name, [])
        if "place" not in writer.state:  # no interrupted run has left a place to go on from
            _write_shards(cfg, readers, _begin(cfg, readers, tokenizer, writer), writer)
        elif "meta" not in writer.state:  # with it, only moving into place was left to do
            note(f"continuing from the last finished shard, after {writer.state['train_tokens']:,} training tokens")
            note("the summary will count skipped records from the present file on")
            _write_shards(cfg, readers, writer.resume(), writer)
        _summarise(writer.publish(), out_dir, +readers[0].skipped)


if __name__ == "__main__":
    run_script(main)
