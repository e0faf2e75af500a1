"""Reads an input, whether files or a Hub dataset, as one stream of documents or of conversations."""

import lzma
import pickle
import sqlite3
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from configurator import Count
from parts import records
from parts.documents import SEPARATOR, Bookmark, Chunk, cut_document, excerpt, split_documents
from parts.errors import UserError, note
from parts.hub import HubDataset
from parts.inputs import UNDECODABLE, InputFile, find_files, note_once, split_named, would_be_garbled
from parts.records import NOT_UTF8, BrokenRecord, Fields, Record, Records, brief, value_at

_BLOCK_CHARS = 2**20
_Document = tuple[Iterable[str], Chunk]  # A document is its text in pieces, and a Chunk that holds its metadata.
_Content = str | list | None  # A record's content is its text or its list of turns.
_TABLES = {"csv", "tsv"}
_RECORD_FORMATS = {"jsonl", "json", "csv", "tsv", "parquet", "arrow", "hf"}
_FORMATS_THAT_USE = {
    "text_field": _RECORD_FORMATS,
    "prompt_field": _RECORD_FORMATS,
    "header_line": _TABLES,
    "quotes": _TABLES,
    "encoding": {"text", "jsonl", "json", "csv", "tsv"},
}


@dataclass
class Reading:
    # Reading the input
    text_field: str | list = ""  # a record's text field, as a name, dotted path or list to join; detected if not given
    prompt_field: str | list = ""  # a record's prompt field, named like text_field, to read records as conversations
    reply_field: str | list = ""  # a record's reply field, which goes with prompt_field
    read: Callable[[dict], object] | None = None  # in a config file: gives a record's text, list of turns, or None
    encoding: str = ""  # the encoding of files without a byte-order mark, such as cp1252; UTF-8 if not given
    skip_bad: bool = False  # count and skip broken records and undecodable lines, instead of stopping
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] = "auto"  # every file's format
    document: Literal["auto", "line"] = "auto"  # line makes each line a document, as for names or molecules
    header_line: Count | None = None  # the line of a table that names its columns; 0 if none does
    quotes: bool | None = None  # false if a table's quotation marks are text, true if they enclose fields
    special_tokens: bool = False  # a name such as <|im_end|> in a document means that token

    def check_used_by(self, *readers: "Reader") -> None:
        """Refuse a setting that no input file uses, and an --encoding that would garble one of several files."""
        files = [file for reader in readers for file in reader.files]
        formats = {file.format for file in files}
        formats_that_use = _FORMATS_THAT_USE | {"format": formats - {"hf"}}
        for key, relevant_formats in formats_that_use.items():
            is_set = getattr(self, key) != getattr(Reading, key)
            if is_set and not formats & relevant_formats:
                raise UserError(f"--{key} has no effect on input read as {', '.join(sorted(formats))}. Leave it out.")

        if self.encoding and len(files) > 1:
            for file in files:
                if would_be_garbled(file):
                    raise UserError(
                        f"{file.path} is UTF-8, and --encoding={self.encoding} would garble it. Leave that out, and "
                        f"convert the other files to UTF-8, as with: iconv -f {self.encoding} -t utf-8"
                    )


def _field_paths(flag: str | list) -> list[str]:
    """A setting such as --text_field is either a list of paths, or one string with commas between them."""
    paths = flag.split(",") if isinstance(flag, str) else flag
    return [str(path) for path in paths if path]


class Reader:
    """Yields the same chunks on every pass. After a pass, `skipped` counts what was left out, by reason.

    With a `split`, it leaves out the files and records that belong to another split. It ignores the files in `omit`.
    """

    def __init__(self, inputs: str | list, options: Reading, split: str = "", commit: str = "", omit: Container = ()):
        self.options = options
        self.split = split
        self.domain_field = ""  # prepare.py may set this. The field's value then labels each record's chunks.
        self.results_of_read: ResultCache | None = None  # prepare.py sets this, since it reads the input several times.
        self.skipped_files = Counter[str]()
        self.skipped = Counter[str]()
        self.layouts: list[dict] = []  # It lists each way in which a file was read, for meta.json.

        # These are the fields that the user asked for.
        text = _field_paths(options.text_field)
        prompt = _field_paths(options.prompt_field)
        reply = _field_paths(options.reply_field)
        if bool(text) + bool(prompt) + bool(options.read) > 1 or (reply and not prompt):
            raise UserError("give only one of these: --text_field, --prompt_field with --reply_field, or read().")
        self.asked = Fields(text, prompt, reply)
        self.unseen = set(self.asked.paths)  # No record has had these fields yet. They may first appear in any record.

        # The input is a Hub dataset, or else one or more files, folders or globs.
        self.hub: HubDataset | None = None
        self.files: list[InputFile] = []
        if isinstance(inputs, str) and inputs.startswith("hf:"):
            self.hub = HubDataset(inputs, commit)
            self.files = [InputFile(Path(self.hub.name), "hf", "")] * self.hub.file_count
        else:
            patterns = [inputs] if isinstance(inputs, str) else inputs
            for pattern in patterns:
                self.files += find_files(str(pattern), options.format, options.encoding, omit, self.skipped_files)

        # These two hold indices into `files`: the files to read, and those that are known to hold validation text.
        self.parts = [number for number, file in enumerate(self.files) if not split or file.split in ("", "train")]
        self.with_validation = {number for number, file in enumerate(self.files) if file.split == "val"}
        for file in self.files:
            if split and file.split == "test":
                note(f"skipping {file.path} (the test split)")

    @property
    def holds_conversations(self) -> bool:
        """This is known only once the first chunk has been read."""
        return any(layout["conversations"] for layout in self.layouts)

    def chunks(self, bookmark: Bookmark | None = None) -> Iterator[Chunk]:
        """Yields the input's chunks from the start, or from the chunk with this bookmark."""
        first_file, first_document, first_chunk = bookmark or (0, 0, 0)
        self.skipped = Counter(self.skipped_files)
        for number in self.parts:
            if number == first_file:
                yield from islice(self.chunks_of_file(number, first_document), first_chunk, None)
            elif number > first_file:
                yield from self.chunks_of_file(number)

        # After a whole pass, a field that no record had is probably misspelt.
        if self.unseen and not bookmark and any(layout["field"] for layout in self.layouts):
            raise UserError(f"no record of {self.files[0].path} has a field {min(self.unseen)}. Check its spelling.")

    def chunks_of_file(self, number: int, first_document: int = 0) -> Iterator[Chunk]:
        file = self.files[number]
        is_plain = file.format == "text" and not self.options.read
        documents = self._from_text(file) if is_plain else self._from_records(number)
        try:
            for document, (pieces, metadata) in islice(enumerate(documents), first_document, None):
                texts = pieces if metadata.turns else cut_document(pieces)  # A conversation is never cut.
                for index, text in enumerate(texts):
                    bookmark = (number, document, index)
                    # metadata[4:] holds the Chunk's fields after the bookmark: turns, learnt and where.
                    yield Chunk(text, index == 0, metadata.domain, bookmark, *metadata[4:])
        except RecursionError:
            raise UserError(f"{file.path} is nested too deeply to be records. Try --format=text.") from None
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
            reason = " ".join(str(error).split())
            raise UserError(f"cannot read {file.path}: {reason}. It may be damaged: get it again.") from None

    def _show(self, file: InputFile, field: str, start: str, is_conversation: bool = False) -> None:
        """Record and print how the input is read. This happens once for each format and field."""
        if self.layouts and self.holds_conversations != is_conversation:
            raise UserError(
                f"of {self.layouts[0]['file']} and {file.path}, one holds conversations and the other plain text. "
                "Give one kind, by a glob if need be. Two datasets can be blended in training."
            )
        if all((layout["format"], layout["field"]) != (file.format, field) for layout in self.layouts):
            layout = {"file": str(file.path), "format": file.format, "field": field}
            self.layouts.append(layout | {"conversations": is_conversation, "start": start[:200]})
            description = "conversations" if is_conversation else "documents"
            if field:
                description += f" from {field}"
            note(f"reading {file.path} as {file.format}: {description}")
            length = 200 if is_conversation else 60  # A conversation's excerpt must be long enough to show a reply.
            note(f"it begins {excerpt(start, length)}")

    def _from_text(self, file: InputFile) -> Iterator[_Document]:
        if self.domain_field:
            raise UserError(f"{file.path} is read as plain text, with no field {self.domain_field}. Name its --format.")
        for pieces in self._split(self._text_blocks(file)):
            start = next(pieces)
            if start:
                self._show(file, "", start)
            self.skipped["blank documents"] += not start
            yield chain([start], pieces), Chunk("", True)

    def _split(self, blocks: Iterable[str]) -> Iterator[Iterator[str]]:
        if self.options.document == "line":
            blocks = (block.replace("\n", SEPARATOR) for block in blocks)
        return split_documents(blocks)

    def _text_blocks(self, file: InputFile) -> Iterator[str]:
        """Yields the file's text in large blocks that end at a line end. With --skip_bad, bad lines are emptied."""
        first_line = 1
        with file.open_text() as stream:
            while block := stream.read(_BLOCK_CHARS) + stream.readline(_BLOCK_CHARS):
                if UNDECODABLE in block:
                    block = self._without_undecodable_lines(block, file, first_line)
                first_line += block.count("\n")
                yield block

    def _without_undecodable_lines(self, block: str, file: InputFile, first_line: int) -> str:
        lines = block.split("\n")
        for index, line in enumerate(lines):
            if UNDECODABLE in line:
                self.reject(f"{file.path}, line {first_line + index}", NOT_UTF8, "undecodable lines")
                lines[index] = SEPARATOR if SEPARATOR in line else ""  # A separator still ends its document.
        return "\n".join(lines)

    def _records(self, number: int) -> Records:
        """Yields each record of a file with its position. A record is a dict, a BrokenRecord, or None if empty."""
        file = self.files[number]
        values: Records
        if self.hub:
            values = ((f"row {row}", record) for row, record in enumerate(self.hub.rows(number), 1))
        elif file.format == "text":  # read() gets each document as a record.
            documents = map("".join, self._split(self._text_blocks(file)))
            values = ((f"document {count}", text or None) for count, text in enumerate(documents, 1))
        elif file.format == "jsonl":
            values = records.json_lines(file)
        else:
            from extras.records.formats import records_of

            values = records_of(file, self.asked.paths, self.options.header_line, self.options.quotes)

        # A list may hold several records. A bare value, such as a string, becomes a record with one field.
        for position, value in values:
            items: Iterable[object] = [value]
            if isinstance(value, list):
                from extras.records.formats import records_in_list

                items = records_in_list(value)
            for item in items:
                where = f"{file.path}, {position}"
                if item is None or isinstance(item, dict | BrokenRecord):
                    yield where, item or None
                else:
                    yield where, {"text": item}

    def _from_records(self, number: int) -> Iterator[_Document]:
        """Yields a document for each record, or several if its text has separators.

        A skipped record yields an empty document, so that the bookmarks of the later ones stay the same.
        """
        file = self.files[number]

        # The first records show which fields to read. They are then put back in front of the others.
        stream = self._records(number)
        head = records.first_few(stream)
        stream = chain(head, stream)
        if _has_lists_in_strings(head):
            from extras.records.formats import with_parsed_cells

            stream = with_parsed_cells(stream)
            head = records.first_few(stream)
            stream = chain(head, stream)
        samples = [record for _, record in head if isinstance(record, dict)]
        split_field = records.split_field(samples)
        fields = _FieldReader(self.options.read, self.asked, samples, [self.domain_field, split_field], file)

        for index, (where, record) in enumerate(stream):
            documents = []
            try:
                if isinstance(record, BrokenRecord):
                    raise record
                if not isinstance(record, dict):
                    self.skipped["records without text"] += 1
                elif self._is_in_split(split_named(str(value_at(record, split_field))), number):
                    if self.options.read:
                        content = self._call_read(record, where, key=f"{index} {number} {file.path}")
                    else:
                        content = fields.read(record, where)
                    documents = self._documents_of(record, content, fields.paths, file, where)
            except BrokenRecord as fault:
                self.reject(where, str(fault))
            yield from documents or [((), Chunk("", True))]

    def _is_in_split(self, split: str, number: int) -> bool:
        """Whether this reader wants a record of file `number` whose split field says `split`."""
        file = self.files[number]
        # If the record names no split, or the same one as the file's name, then the file's split applies.
        if not split or split == split_named(file.path.name):
            split = file.split or "train"
        if split == "val":
            self.with_validation.add(number)
        is_skipped_test = self.split == "train" and split == "test"
        self.skipped["records of the test split"] += is_skipped_test
        return self.split in ("", split)

    def _call_read(self, record: Record, where: str, key: str) -> _Content:
        """The user's function sees each record only once, because it may count records or drop duplicates."""
        assert self.options.read
        call = partial(_call_checked, self.options.read, record, where)
        result = self.results_of_read.get(key, call) if self.results_of_read else call()
        if not isinstance(result, list | dict):
            return result
        from extras.records.turns import content_of

        return content_of({"turns": result}, Fields(prompt=["turns"]))

    def _documents_of(
        self, record: Record, content: _Content, paths: list[str], file: InputFile, where: str
    ) -> list[_Document]:
        """Turn `content`, which was read from these `paths` of the record, into documents."""
        self.unseen = {path for path in self.unseen if path in paths and value_at(record, path) is None}
        field = ",".join(paths)
        domain = ""
        if self.domain_field:
            label = value_at(record, self.domain_field)
            if label is not None:
                domain = str(label).strip()
            domain = domain or "none"

        # A record with nothing to train on is counted and skipped.
        if content == []:
            self.skipped["records marked as not to be learnt"] += 1
            return []
        if not content or (isinstance(content, str) and content.isspace()):
            self.skipped["records dropped by read" if self.options.read else "records without text"] += 1
            return []

        # A text gives one document, or several if it has separators.
        if isinstance(content, str):
            text = records.cleaned(content)
            self._show(file, field, text)
            texts: Iterable[str] = [text]
            if SEPARATOR in text or self.options.document == "line":
                texts = map("".join, self._split([text]))
            return [([part], Chunk("", True, domain, where=where)) for part in texts if part]

        # A list of turns gives one conversation.
        from extras.records.turns import conversation_chunk

        if self.options.document == "line" or self.options.special_tokens:
            raise UserError(f"{where} is a conversation. --document and --special_tokens are only for plain text.")
        chunk = conversation_chunk(content, self.skipped)._replace(domain=domain, where=where)
        preview = " ".join(f"[{role}] {message[:80]}" for role, message in chunk.turns[:3])
        self._show(file, field, preview, is_conversation=True)
        return [([chunk.text], chunk)]

    def reject(self, where: str, fault: str, counted_as: str = "broken records") -> None:
        """Stop with an error about a bad record or line. With --skip_bad, only count it."""
        if not self.options.skip_bad:
            if fault != NOT_UTF8:
                advice = "Repair it"
            elif len(self.files) == 1:
                advice = "Name the file's --encoding"
            else:  # --encoding would apply to the other files too.
                advice = "Convert this file to UTF-8, as with iconv"
            fault = fault.replace("UTF-8", self.options.encoding or "UTF-8")
            raise UserError(f"{where}: {fault}. {advice}, or leave such parts out with --skip_bad.")
        self.skipped[counted_as] += 1


class ResultCache:
    """Remembers the results of a function in a temporary file, because they may not fit in memory."""

    def __init__(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self.database = sqlite3.connect(path)
        self.database.execute("PRAGMA journal_mode = OFF")
        self.database.execute("CREATE TABLE results (key TEXT PRIMARY KEY, result BLOB)")
        self.is_last_pass = False  # In the last pass, new results need not be stored.

    def get(self, key: str, compute: Callable[[], _Content]) -> _Content:
        key = key.encode(errors="backslashreplace").decode()  # A file's name may not be valid Unicode.
        row = self.database.execute("SELECT result FROM results WHERE key = ?", [key]).fetchone()
        if row:
            return pickle.loads(row[0])
        result = compute()
        if not self.is_last_pass:
            self.database.execute("INSERT INTO results VALUES (?, ?)", [key, pickle.dumps(result)])
        return result

    def close(self) -> None:
        self.database.close()


class _FieldReader:
    """Takes the text or the turns out of each record of one file."""

    def __init__(
        self, function: Callable | None, asked: Fields, samples: list[Record], labels: list[str], file: InputFile
    ) -> None:
        """`samples` are the first records, and `labels` the fields that name a record's domain and its split."""
        self.asked = asked
        self.samples = samples
        self.labels = labels
        self.file = file
        self.paths = asked.text or ["text"]  # These are the fields that are read.
        if function:
            self.paths = ["read()"]
        self.unused: list[str] = []
        self.has_layout = False

        # All the samples must be simple, because one that is not may change how the simple ones are understood.
        texts = [records.simple_text(sample, asked, labels) for sample in samples]
        self.is_simple = any(texts) and None not in texts

        # A --domain_field that none of the samples has is probably misspelt.
        domain_field = labels[0]
        can_check_domain = domain_field and samples and not function
        if can_check_domain and all(value_at(sample, domain_field) is None for sample in samples):
            names = ", ".join(records.values_by_path(samples))
            raise UserError(f"{file.path} has no field {domain_field}. Its fields are {names:.1000}")

    def read(self, record: Record, where: str) -> _Content:
        text = records.simple_text(record, self.asked, self.labels) if self.is_simple else None
        if text is not None:
            self._mention_unused_fields(record)
            return text

        # Any other record needs the extra, which detects the file's layout from the samples.
        from extras.records.layouts import Layout

        if not self.has_layout:
            self.layout = Layout(self.samples or [record], str(self.file.path), self.asked, self.labels)
            self.has_layout = True
        content = self.layout.read(record, where)
        self.paths = self.layout.fields.paths
        return content

    def _mention_unused_fields(self, record: Record) -> None:
        known = {path.lower() for path in [*self.paths, *self.labels, *self.unused]}
        unknown = [path for path, _ in records.leaves(record) if path.lower() not in known]
        new = list(dict.fromkeys(unknown))  # This drops duplicates and keeps the order.
        if new and len(self.unused) < 30:
            self.unused += new
            note_once(f"not used: {', '.join(new)}")


def _has_lists_in_strings(head: list[tuple[str, object]]) -> bool:
    """Whether a field of most of these records looks like JSON, as a conversation does in a cell of a table."""
    samples = [record for _, record in head if isinstance(record, dict)]
    # Each string votes for its field if it looks like JSON, and against it otherwise.
    votes: Counter[str] = Counter()
    for record in samples:
        for key, value in record.items():
            if isinstance(value, str) and value not in ("", "[]"):
                votes[key] += 1 if value.startswith(("[", "{")) else -1
    return any(total > 0 for total in votes.values())


def _call_checked(read: Callable, record: Record, where: str) -> _Content:
    """Call the user's read() and check its result. An error names the record and the line of read() that failed."""
    try:
        result = read(record)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[:2][-1]  # The second frame, if any, is read() itself.
        fault = f"read() fails at {frame.filename}, line {frame.lineno}, with {type(error).__name__}: {error}"
        raise UserError(f"{where}: {fault}. The record is {brief.repr(record):.1000}") from None
    if result is None or isinstance(result, str):
        return result

    from extras.records.turns import turn_list

    if not turn_list(result):
        wanted = "a text, None, or a list of turns such as {'role': 'user', 'content': 'Hi'}"
        raise UserError(f"{where}: read() must return {wanted}, and not {brief.repr(result):.300}")
    return result
