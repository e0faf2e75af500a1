"""Turn text or conversations into a tokenizer and shards of tokens for train.py.

python prepare.py --input=FILE|FOLDER|GLOB|hf:OWNER/NAME --out_dir=data/mine
"""

import copy
import json
import math
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from pathlib import Path

from tqdm import tqdm

from configurator import Amount, Count, configure
from parts import code_record, vocabulary
from parts.datasets import FORMAT, find_dataset, open_dataset
from parts.documents import Chunk
from parts.encoding import Encoded, encode_all, encode_chunk
from parts.errors import UserError, command, note, printable, run_script
from parts.files import lock_folder
from parts.holdout import Copies, Document, HoldOut, Splitter, Survey, held_out_text, with_documents
from parts.hub import hub_repo, parse_name
from parts.shards import MEASURES_RECALL
from parts.text import Reader, Reading, ResultCache
from parts.tokenizer import MAX_VOCAB, Tokenizer, tokenizers_match
from parts.writer import (
    DATASET_FILE,
    Counts,
    Meta,
    Place,
    ShardWriter,
    State,
    check_content,
    hash_files,
    unfinished_state,
    write_meta,
)

_PACKAGES_THAT_MATTER = {"sentencepiece", "tokenizers", "jinja2", "datasets", "pyarrow"}


@dataclass
class Settings(Reading):
    input: list | str = ""  # a file, folder or glob (or a list), or hf:OWNER/NAME[@REVISION]; else Python's library
    out_dir: str = "data/stdlib"  # where the dataset goes
    val_input: list | str = ""  # validation text; without it, part of the input is held out
    val_fraction: Amount | None = None  # the share to hold out; by default 1%, or more of a short text; 0 trains on all
    tokenizer: str = "bpe"  # bpe, char, lengthmax; or that of a .model file, a dataset, a run or a Hugging Face model
    vocab_size: Count | None = None  # for bpe and lengthmax; by default it suits the size of the text
    tokenizer_sample_mb: Amount = 20.0  # a new tokenizer learns from about this much of the training text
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
        if not (self.val_fraction is None or self.val_fraction < 1 or self.val_input or self.val_split):
            raise ValueError("val_fraction must be below 1")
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


def main() -> None:
    cfg = configure(Settings)
    out_dir = Path(cfg.out_dir).expanduser()
    if not cfg.input:
        note("no --input given: using the source of Python's standard library, with each file as a document")
    _mention_idle_settings(cfg)

    # Open the input, and the tokenizer unless one is to be trained.
    readers = _open_inputs(cfg, out_dir)
    tokenizer = None
    if cfg.tokenizer not in vocabulary.TRAINABLE:
        from parts.checkpoint import existing_tokenizer  # This loads torch, which the worker processes do not need.

        tokenizer = existing_tokenizer(cfg.tokenizer)
    state = _new_state(cfg, readers, tokenizer)

    # Without --overwrite, a finished dataset is only checked.
    if (out_dir / "meta.json").exists() and not cfg.overwrite:
        _check_up_to_date(cfg, out_dir, readers, tokenizer, state)
        print(f"{out_dir} is up to date")
    else:
        with lock_folder(out_dir):
            state = _state_to_continue(cfg, out_dir, state)
            with closing(ShardWriter(out_dir, state, cfg.shard_tokens)) as writer:
                _write_dataset(cfg, readers, tokenizer, writer)
                _print_summary(writer.publish(), +readers[0].skipped)
    _print_next_commands(cfg, out_dir)


# The input.


def _open_inputs(cfg: Settings, out_dir: Path) -> list[Reader]:
    """A reader for the input, and one for the val_input if there is one."""
    commits = unfinished_state(out_dir).get("versions", {})  # An unfinished dataset keeps its commit of the Hub.
    own_files = {path.resolve() for path in out_dir.glob("*") if DATASET_FILE.fullmatch(path.name)}
    readers = [Reader(cfg.input or _standard_library(), cfg, "train", commits.get(str(cfg.input), ""), own_files)]
    if cfg.val_input:
        commit = commits.get(str(cfg.val_input), "")
        if readers[0].hub and cfg.val_split:
            commit = readers[0].hub.commit
        readers.append(Reader(cfg.val_input, cfg, "", commit, own_files))
        readers[1].unseen = set()  # A rare field need not occur in both.
    for reader in readers:
        reader.domain_field = cfg.domain_field
    cfg.check_used_by(*readers)
    return readers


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


# Writing the dataset.


def _write_dataset(cfg: Settings, readers: list[Reader], tokenizer: Tokenizer | None, writer: ShardWriter) -> None:
    """Write the shards into the writer's hidden folder, from the start or from where an interrupted run stopped."""
    state = writer.state
    if "meta" in state:  # The interrupted run had written everything.
        return
    with ExitStack() as stack:
        for name, reader in zip(("input", "val_input"), readers, strict=False):
            reader.layouts = state["read"].setdefault(name, [])
            if cfg.read:
                reader.results_of_read = stack.enter_context(closing(ResultCache(writer.folder / f"{name}.sqlite")))

        if "place" in state:
            note(f"continuing from the last finished shard, after {state['train_tokens']:,} training tokens")
            tokenizer = writer.resume()
            splitter = _make_splitter(readers, state)
        else:
            survey = _survey_input(cfg, readers, state)
            splitter = _make_splitter(readers, state)
            given = _given_validation(readers, state)
            tokenizer = tokenizer or _train_tokenizer(cfg, survey, splitter, readers[0], given)
            _check_tokenizer(tokenizer, readers[0], survey)
            writer.begin(tokenizer)
            if given:
                _write_given_validation(cfg, given, readers[0], tokenizer, writer)
            state["place"] = Place(bookmark=None, chars=0, document=[0, 0], offset=0, copies=[0, 0])
        _write_input(cfg, readers[0], splitter, tokenizer, writer)

    more = "conversations with different prompts" if readers[0].holds_conversations else "text"
    if writer.totals("train")["tokens"] < 2:
        raise UserError(
            f"nothing is left to train on once the validation text and its copies are taken out. Give more {more}, "
            "or train on all of it with --val_fraction=0."
        )
    if writer.totals("val")["tokens"] < 2:
        raise UserError(
            f"the val split needs at least 2 tokens and has fewer. Give more {more}, or raise --val_fraction."
        )
    writer.seal(tokenizer)


def _survey_input(cfg: Settings, readers: list[Reader], state: State) -> Survey:
    """A first pass over the input, which decides what is held out and samples text for the tokenizer."""
    reader = readers[0]
    sample_chars = int(cfg.tokenizer_sample_mb * 1e6)
    max_tokens = cfg.max_tokens or math.inf
    limit = 16 * max_tokens  # Hardly any text has more characters in a token.
    if reader.hub:  # Only the start of a download is read more than once.
        limit = min(limit, sample_chars)
    chunks = tqdm(reader.chunks(), "reading", unit=" chunks", disable=None, leave=False)
    survey = Survey(chunks, sample_chars, limit, sure_to_use=max_tokens, alphabet=cfg.tokenizer == "char")
    if not survey.chars:
        reasons = "".join(f" Skipped {reason}: {count:,}." for reason, count in (+reader.skipped).items())
        raise UserError(f"the input holds no text to train on.{reasons}")
    state["chars"] = survey.chars if survey.complete else None
    state["surveyed_chars"] = survey.chars
    state["with_validation"] = sorted(reader.with_validation)

    state["hold_out"] = {}
    state["recall_fraction"] = 0.0
    given = _given_validation(readers, state)
    if given and len(readers) == 1:
        note(f"the input has its own validation split, in {given.files[given.parts[0]].path}")
        if cfg.val_fraction is not None:
            note("warning: --val_fraction has no effect with validation text that is given")
    elif not given and cfg.val_fraction == 0:
        state["recall_fraction"] = survey.recall_fraction()
    elif not given:
        state["hold_out"] = asdict(survey.hold_out(cfg.val_fraction))
    return survey


def _given_validation(readers: list[Reader], state: State) -> Reader | None:
    """The --val_input, or else the input's own validation split."""
    if len(readers) > 1:
        return readers[1]
    if not state["with_validation"]:
        return None
    own = copy.copy(readers[0])
    own.split = "val"
    own.parts = state["with_validation"]
    own.skipped_files = Counter()
    return own


def _make_splitter(readers: list[Reader], state: State) -> Splitter:
    """This reads the validation text, so that its copies can be left out of training."""
    splitter = Splitter(HoldOut(**state["hold_out"]), recall_fraction=state["recall_fraction"])
    if given := _given_validation(readers, state):
        splitter.copies = Copies(given.chunks())
    elif state["hold_out"] and not readers[0].holds_conversations:  # The copies of a conversation are held out too.
        splitter.copies = Copies(held_out_text(readers[0].chunks(), splitter.hold_out, state["surveyed_chars"]))
    return splitter


def _train_tokenizer(
    cfg: Settings, survey: Survey, splitter: Splitter, reader: Reader, given: Reader | None
) -> Tokenizer:
    if cfg.tokenizer == "char":
        alphabet = set(survey.alphabet)
        for chunk in given.chunks() if given else ():
            alphabet.update(chunk.text)
        if reader.holds_conversations:
            from extras.chat.template import TEMPLATE_TEXT

            alphabet.update(TEMPLATE_TEXT)
        # One long text has no use for a boundary token.
        with_boundary = survey.documents > 1 or reader.holds_conversations
        return vocabulary.character_tokenizer(alphabet, with_boundary=with_boundary)

    train = vocabulary.train_bpe
    if cfg.tokenizer == "lengthmax":
        from extras.lengthmax import train_lengthmax

        train = train_lengthmax
    sample = survey.training_sample(splitter)
    note(f"training a {cfg.tokenizer} tokenizer on {sum(map(len, sample)):,} characters")
    if cfg.vocab_size is None:
        return vocabulary.sized_to_text(train, sample, min(survey.chars, 4 * cfg.max_tokens or math.inf))
    tokenizer = train(sample, cfg.vocab_size)
    if tokenizer.vocab_size < cfg.vocab_size:
        note(f"the text is too small for {cfg.vocab_size:,} ids: the vocabulary shrinks to {tokenizer.vocab_size:,}")
    return tokenizer


def _check_tokenizer(tokenizer: Tokenizer, reader: Reader, survey: Survey) -> None:
    if reader.holds_conversations:
        from extras.chat.template import reply_end_ids

        reply_end_ids(tokenizer)  # This refuses a tokenizer that cannot end a turn.
    elif tokenizer.boundary_id is None and survey.documents > 1:
        note(
            "warning: the tokenizer has no special token to put between documents, so they run together. "
            "To keep them apart, end each with a line break, or let prepare.py train a tokenizer."
        )


def _write_given_validation(
    cfg: Settings, given: Reader, reader: Reader, tokenizer: Tokenizer, writer: ShardWriter
) -> None:
    for chunk in given.chunks():
        if bool(chunk.turns) != reader.holds_conversations:
            raise UserError("of --input and --val_input, one holds conversations and the other plain text.")
        _add(writer, given, "val", chunk, encode_chunk(tokenizer, chunk, cfg.special_tokens))
    reader.skipped_files.update({f"in validation, {reason}": count for reason, count in (+given.skipped).items()})


def _write_input(cfg: Settings, reader: Reader, splitter: Splitter, tokenizer: Tokenizer, writer: ShardWriter) -> None:
    """The last pass over the input: tokenize it on all cores, and write it to the shards."""
    state = writer.state
    if reader.results_of_read:
        reader.results_of_read.is_last_pass = True
    # A worker takes a moment to start, so a small input gets fewer.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = cfg.workers or min(cores, 1 + (state["chars"] or 10**9) // 4_000_000)
    parts = encode_all(_labelled_parts(reader, splitter, state["place"]), tokenizer, cfg.special_tokens, workers)

    interval = 0.1 if sys.stderr.isatty() else 30  # A log file keeps every redrawing of the bar.
    style = {"unit": "char", "unit_scale": True, "leave": False, "mininterval": interval, "delay": interval}
    with tqdm(total=state["chars"], initial=state["place"]["chars"], **style) as bar:  # type: ignore[call-overload]
        for (split, place), chunk, encoded in parts:
            if writer.finished_a_shard and place:  # An interrupted run continues from here.
                state["place"] = place
                writer.save_state()
            room = cfg.max_tokens - state["train_tokens"]
            if cfg.max_tokens and split == "train" and len(encoded.tokens) > room:
                if room > 1 and not chunk.turns:  # The last document is cut short, but a conversation never is.
                    kept = encoded.tokens[:room]
                    writer.add(split, chunk._replace(text=tokenizer.decode(kept)), Encoded(kept))
                break
            _add(writer, reader, split, chunk, encoded)
            bar.update(len(chunk.text))


def _labelled_parts(
    reader: Reader, splitter: Splitter, start: Place
) -> Iterator[tuple[tuple[str, Place | None], Chunk]]:
    """The input's parts, each with its split. A chunk's first part also has the place at which to read it again."""
    chars = start["chars"]
    copies, copied_chars = start["copies"]
    chunks = with_documents(reader.chunks(start["bookmark"]), Document(*start["document"]), start["offset"])
    for chunk, document, offset in chunks:
        place = Place(
            bookmark=chunk.bookmark, chars=chars, document=list(document), offset=offset, copies=[copies, copied_chars]
        )
        for index, (use, part) in enumerate(splitter.parts(chunk, document, offset)):
            if use == "copy":
                copies += part.first
                copied_chars += len(part.text)
            else:
                yield (use, place if index == 0 else None), part
        chars += len(chunk.text)
    reader.skipped[f"copies of validation text in training, of {copied_chars:,} characters in all"] += copies


def _add(writer: ShardWriter, reader: Reader, split: str, chunk: Chunk, encoded: Encoded) -> None:
    if encoded.fault:
        reader.reject(chunk.where, encoded.fault)
    else:
        writer.add(split, chunk, encoded)


# Whether a dataset that is already there is the one that this command would write.


def _new_state(cfg: Settings, readers: list[Reader], tokenizer: Tokenizer | None) -> State:
    """The "recipe" is a hash of all that decides the shards, except for read(), which may depend on anything."""
    # The inputs and the tokenizer count by their content, and the other settings here cannot change the shards.
    elsewhere = ("input", "val_input", "tokenizer", "out_dir", "workers", "overwrite", "read")
    settings = {
        key: value for key, value in vars(cfg).items() if key not in elsewhere and value != getattr(Settings, key, None)
    }
    files = [file.path for reader in readers if not reader.hub for file in reader.files]
    inputs = [[reader.hub and reader.hub.name, reader.files] for reader in readers]

    # The code includes the extras, which are imported only when they are needed.
    sources = {code_record.PROJECT / name for name in code_record.imported_sources()}
    sources |= {path for folder in ("parts", "extras") for path in (code_record.PROJECT / folder).rglob("*.py")}
    packages = sorted(
        (each.name, each.version) for each in distributions() if each.name.lower() in _PACKAGES_THAT_MATTER
    )
    recipe = [settings, inputs, tokenizer.state() if tokenizer else cfg.tokenizer, bool(cfg.read), packages]

    hubs = [reader.hub for reader in readers if reader.hub]
    return State(
        format=FORMAT,
        fingerprints={
            "settings": hash_files(repr(settings), []),
            "recipe": hash_files(repr(recipe), files + sorted(sources)),
        },
        versions={hub.name: hub.commit or hash_files("", hub.local_files) for hub in hubs},  # A folder has no commit.
        shards=[],
        domains={},
        read={},
        train_tokens=0,
    )


def _check_up_to_date(
    cfg: Settings, out_dir: Path, readers: list[Reader], tokenizer: Tokenizer | None, state: State
) -> None:
    """Raise an error unless the finished dataset in out_dir is whole, and is what this command would write."""
    stored_tokenizer, _ = open_dataset(str(out_dir.absolute()))  # This names any shard that is missing or damaged.
    meta: Meta = json.loads((out_dir / "meta.json").read_bytes())
    stored, current = meta["fingerprints"], state["fingerprints"]
    if stored.get("settings", current["settings"]) != current["settings"]:
        raise _holds_another_dataset(out_dir)
    for name, version in meta.get("versions", {}).items():
        if state["versions"].get(name, version) != version:
            raise UserError(
                f"{name} has changed since {out_dir} was made from its version {version}. "
                "Keep using that dataset, or prepare it again with --overwrite."
            )
    check_content(out_dir, meta)
    if stored["recipe"] == current["recipe"] and not cfg.read:
        return

    note(f"preparing the text again, to see whether {out_dir} is up to date")
    with lock_folder(out_dir), closing(ShardWriter(out_dir, state, cfg.shard_tokens, ".comparison")) as writer:
        _write_dataset(cfg, readers, tokenizer, writer)
        has_same_shards = _content_of(meta) == _content_of(state["meta"])
        if not (has_same_shards and tokenizers_match(stored_tokenizer, writer.tokenizer())):
            raise _holds_another_dataset(out_dir)
        stored |= current  # Next time the answer is quick.
        write_meta(out_dir, meta)


def _content_of(meta: Meta) -> list:
    fingerprints = {name: domain["fingerprint"] for name, domain in meta["domains"].items()}
    return [fingerprints, meta["boundary_id"], [(shard["file"], shard["tokens"]) for shard in meta["shards"]]]


def _state_to_continue(cfg: Settings, out_dir: Path, new: State) -> State:
    """The state of an interrupted run of this very command, or else the `new` one."""
    interrupted = unfinished_state(out_dir)
    is_same_command = all(interrupted.get(key) == new.get(key) for key in ("format", "fingerprints", "versions"))
    was_moving_in = is_same_command and "meta" in interrupted
    if not cfg.overwrite:
        has_shards = any(DATASET_FILE.fullmatch(path.name) or path.name == "train.bin" for path in out_dir.iterdir())
        if has_shards and not was_moving_in:
            raise _holds_another_dataset(out_dir)
        if interrupted and not is_same_command:
            raise UserError(
                f"{out_dir} holds an unfinished dataset, from other text, settings or code. "
                "Run its own command again to finish it, or discard it with --overwrite."
            )
    # A read() may have been edited, or may depend on the records that it has seen. So it starts from the beginning.
    return interrupted if is_same_command and not cfg.read else new


def _holds_another_dataset(out_dir: Path) -> UserError:
    return UserError(
        f"{out_dir} already holds a dataset, made from other text or settings, or by other code. "
        "Choose another --out_dir, or replace it with --overwrite."
    )


# What is printed at the end.


def _print_summary(meta: Meta, skipped: Counter[str]) -> None:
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
    if meta["val_is_training_text"]:
        print(MEASURES_RECALL)
    print(f"vocabulary: {meta['vocab_size']:,} ids, {meta['vocab_used'] / meta['vocab_size']:.1%} of them used")
    for name, version in meta["versions"].items():
        print(f"{name} was read at version {version}")
    for reason, count in skipped.items():
        print(f"skipped {reason}: {count:,}")


def _print_next_commands(cfg: Settings, out_dir: Path) -> None:
    """Text that was prepared with a model's tokenizer is meant for fine-tuning that model."""
    run_dir = Path("out") / out_dir.resolve().name
    model = Path(cfg.tokenizer).expanduser()
    is_model_folder = any((model / name).is_file() for name in ("latest.pt", "best.pt", "ckpt.pt", "config.json"))
    is_model = is_model_folder or model.suffix == ".pt" or hub_repo(cfg.tokenizer)
    if cfg.tokenizer in vocabulary.TRAINABLE or find_dataset(cfg.tokenizer) or not is_model:
        print(f"to train: {command('train', f'--dataset={out_dir}', f'--out_dir={run_dir}', '--budget_minutes=3')}")
        return
    if run_dir.resolve() in (model.resolve(), model.resolve().parent):
        run_dir = run_dir.with_name(f"{run_dir.name}_tuned")
    fine_tune = command("train", f"--init_from={cfg.tokenizer}", f"--dataset={out_dir}", f"--out_dir={run_dir}")
    print(f"to fine-tune: {fine_tune}")


if __name__ == "__main__":
    run_script(main)
