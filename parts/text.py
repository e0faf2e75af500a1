"""Reading an input, whether files or a Hub dataset, as one stream of documents or of conversations."""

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
_Document = tuple[Iterable[str], Chunk]  # its text in pieces, and a chunk with everything else about it
_Content = str | list | None  # what is read of a record: its text, or its turns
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
    text_field: str | list = ""  # of records: a name, a dotted path, or several to join; found if not given
    prompt_field: str | list = ""  # likewise, to read records as conversations
    reply_field: str | list = ""  # goes with prompt_field
    read: Callable[[dict], object] | None = None  # in a config file: gives a record's text, list of turns, or None
    encoding: str = ""  # of files without a byte-order mark, such as cp1252; UTF-8 if not given
    skip_bad: bool = False  # count and skip broken records and undecodable lines, instead of stopping
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] = "auto"  # of every file
    document: Literal["auto", "line"] = "auto"  # line makes each line a document, as for names or molecules
    header_line: Count | None = None  # the line of a table that names its columns; 0 if none does
    quotes: bool | None = None  # false if a table's quotation marks are text, true if they enclose fields
    special_tokens: bool = False  # a name such as <|im_end|> in a document means that token

    def check_used_by(self, *readers: "Reader") -> None:
        formats = {file.format for reader in readers for file in reader.files}
        for key, users in (_FORMATS_THAT_USE | {"format": formats - {"hf"}}).items():
            if getattr(self, key) != getattr(Reading, key) and not formats & users:
                raise UserError(f"--{key} has no effect on input read as {', '.join(sorted(formats))}. Leave it out.")
        files = [file for reader in readers for file in reader.files]
        if self.encoding and len(files) > 1:
            for file in filter(would_be_garbled, files):
                raise UserError(
                    f"{file.path} is UTF-8, and --encoding={self.encoding} would garble it. Leave that out, and "
                    f"convert the other files to UTF-8, as with: iconv -f {self.encoding} -t utf-8"
                )


class Reader:
    """Reads the same chunks each time. After a pass, `skipped` counts what was left out, by reason.

    With a `split` it leaves out the files and records that say they belong to another. Files in `omit` are no input.
    """

    def __init__(self, inputs: str | list, options: Reading, split: str = "", commit: str = "", omit: Container = ()):
        self.options, self.split = options, split
        self.domain_field = ""  # prepare.py may set one, whose value then labels each record's chunks
        flags = (options.text_field, options.prompt_field, options.reply_field)
        lists = (flag.split(",") if isinstance(flag, str) else flag for flag in flags)
        text, prompt, reply = self.asked = Fields(*([str(path) for path in paths if path] for paths in lists))
        if bool(text) + bool(prompt) + bool(options.read) > 1 or (reply and not prompt):
            raise UserError("give only one of these: --text_field, --prompt_field with --reply_field, or read().")
        self.results_of_read: ResultCache | None = None  # prepare.py sets this, since it reads the input several times.
        self.skipped_files = Counter[str]()
        self.skipped = Counter[str]()
        self.layouts: list[dict] = []  # each way in which a file was read, as meta.json records it
        self.unseen = set(self.asked.paths)  # a field may first appear in any record
        self.hub = HubDataset(inputs, commit) if isinstance(inputs, str) and inputs.startswith("hf:") else None
        self.files = [InputFile(Path(self.hub.name), "hf", "")] * self.hub.file_count if self.hub else []
        for pattern in [] if self.hub else [inputs] if isinstance(inputs, str) else inputs:
            self.files += find_files(str(pattern), options.format, options.encoding, omit, self.skipped_files)
        # The numbers of the files to be read, and of those that are known to hold validation text.
        self.parts = [n for n, file in enumerate(self.files) if not split or file.split in ("", "train")]
        self.with_validation = {number for number, file in enumerate(self.files) if file.split == "val"}
        for file in self.files:
            if split and file.split == "test":
                note(f"skipping {file.path} (the test split)")

    @property
    def holds_conversations(self) -> bool:
        """Known once the first chunk has been read."""
        return any(layout["conversations"] for layout in self.layouts)

    def chunks(self, bookmark: Bookmark | None = None) -> Iterator[Chunk]:
        """From the start, or from the chunk with this bookmark."""
        first_file, first_document, first_chunk = bookmark or (0, 0, 0)
        self.skipped = Counter(self.skipped_files)
        for number in self.parts:
            if number == first_file:
                yield from islice(self.chunks_of_file(number, first_document), first_chunk, None)
            elif number > first_file:
                yield from self.chunks_of_file(number)
        if self.unseen and not bookmark and any(layout["field"] for layout in self.layouts):
            raise UserError(f"no record of {self.files[0].path} has a field {min(self.unseen)}. Check its spelling.")

    def chunks_of_file(self, number: int, first_document: int = 0) -> Iterator[Chunk]:
        file = self.files[number]
        is_plain = file.format == "text" and not self.options.read
        documents = self._from_text(file) if is_plain else self._from_records(number)
        try:
            for document, (pieces, about) in islice(enumerate(documents), first_document, None):
                for index, text in enumerate(pieces if about.turns else cut_document(pieces)):
                    yield Chunk(text, index == 0, about.domain, (number, document, index), *about[4:])
        except RecursionError:
            raise UserError(f"{file.path} is nested too deeply to be records. Try --format=text.") from None
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
            reason = " ".join(str(error).split())
            raise UserError(f"cannot read {file.path}: {reason}. It may be damaged: get it again.") from None

    def _show(self, file: InputFile, field: str, start: str, is_conversation: bool = False) -> None:
        """Say how the input is read, and again for a file that is read in another way."""
        if self.layouts and self.holds_conversations != is_conversation:
            raise UserError(
                f"of {self.layouts[0]['file']} and {file.path}, one holds conversations and the other plain text. "
                "Give one kind, by a glob if need be. Two datasets can be blended in training."
            )
        if all((layout["format"], layout["field"]) != (file.format, field) for layout in self.layouts):
            layout = {"file": str(file.path), "format": file.format, "field": field}
            self.layouts.append(layout | {"conversations": is_conversation, "start": start[:200]})
            what = ("conversations" if is_conversation else "documents") + (field and f" from {field}")
            note(f"reading {file.path} as {file.format}: {what}")
            note(f"it begins {excerpt(start, 200 if is_conversation else 60)}")  # far enough to show a reply

    def _from_text(self, file: InputFile) -> Iterator[_Document]:
        if self.domain_field:
            raise UserError(f"{file.path} is read as plain text, with no field {self.domain_field}. Name its --format.")
        for pieces in self._split(self._text_blocks(file)):
            if start := next(pieces):
                self._show(file, "", start)
            self.skipped["blank documents"] += not start
            yield chain([start], pieces), Chunk("", True)

    def _split(self, blocks: Iterable[str]) -> Iterator[Iterator[str]]:
        by_line = self.options.document == "line"
        return split_documents(block.replace("\n", SEPARATOR) if by_line else block for block in blocks)

    def _text_blocks(self, file: InputFile) -> Iterator[str]:
        line = 1
        with file.open_text() as stream:
            while block := stream.read(_BLOCK_CHARS) + stream.readline(_BLOCK_CHARS):
                lines = block.split("\n") if UNDECODABLE in block else [block]
                for offset in (offset for offset, text in enumerate(lines) if UNDECODABLE in text):
                    self.reject(f"{file.path}, line {line + offset}", NOT_UTF8, "undecodable lines")
                    lines[offset] = SEPARATOR if SEPARATOR in lines[offset] else ""
                line += block.count("\n")
                yield "\n".join(lines)

    def _records(self, number: int) -> Records:
        """Each record of a file as a dict, None if it is empty, or a BrokenRecord."""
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

        for position, value in values:
            items: Iterable[object] = [value]
            if isinstance(value, list):
                from extras.records.formats import records_in_list

                items = records_in_list(value)
            for item in items:
                is_bare_value = item is not None and not isinstance(item, dict | BrokenRecord)
                yield f"{file.path}, {position}", {"text": item} if is_bare_value else item or None

    def _from_records(self, number: int) -> Iterator[_Document]:
        """A document for each record, or several if it has separators. One that is left out keeps its place."""
        file = self.files[number]
        found = self._records(number)
        head = records.first_few(found)
        found = chain(head, found)
        if _has_lists_in_strings(head):
            from extras.records.formats import with_parsed_cells

            found = with_parsed_cells(found)
            head = records.first_few(found)
            found = chain(head, found)
        samples = [record for _, record in head if isinstance(record, dict)]
        split_field = records.split_field(samples)
        fields = _FieldReader(self.options.read, self.asked, samples, [self.domain_field, split_field], file)

        for index, (where, record) in enumerate(found):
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
        file = self.files[number]
        if not split or split == split_named(file.path.name):  # then the file's name tells whether it was asked for
            split = file.split or "train"
        if split == "val":
            self.with_validation.add(number)
        self.skipped["records of the test split"] += (self.split, split) == ("train", "test")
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
        """`content` is what was read from these `paths` of the record."""
        self.unseen = {path for path in self.unseen if path in paths and value_at(record, path) is None}
        field = ",".join(paths)
        domain = ""
        if self.domain_field:
            label = value_at(record, self.domain_field)
            domain = "none" if label is None else str(label).strip() or "none"

        if content == []:
            self.skipped["records marked as not to be learnt"] += 1
            return []
        if not content or (isinstance(content, str) and content.isspace()):
            self.skipped["records dropped by read" if self.options.read else "records without text"] += 1
            return []
        if isinstance(content, str):
            text = records.cleaned(content)
            self._show(file, field, text)
            texts: Iterable[str] = [text]
            if SEPARATOR in text or self.options.document == "line":
                texts = map("".join, self._split([text]))
            return [([part], Chunk("", True, domain, where=where)) for part in texts if part]

        from extras.records.turns import conversation_chunk

        if self.options.document == "line" or self.options.special_tokens:
            raise UserError(f"{where} is a conversation. --document and --special_tokens are only for plain text.")
        chunk = conversation_chunk(content, self.skipped)._replace(domain=domain, where=where)
        self._show(file, field, " ".join(f"[{role}] {text[:80]}" for role, text in chunk.turns[:3]), True)
        return [([chunk.text], chunk)]

    def reject(self, where: str, fault: str, counted_as: str = "broken records") -> None:
        if not self.options.skip_bad:
            if fault != NOT_UTF8:
                way_out = "Repair it"
            elif len(self.files) == 1:
                way_out = "Name the file's --encoding"
            else:  # That setting would apply to the other files too.
                way_out = "Convert this file to UTF-8, as with iconv"
            fault = fault.replace("UTF-8", self.options.encoding or "UTF-8")
            raise UserError(f"{where}: {fault}. {way_out}, or leave such parts out with --skip_bad.")
        self.skipped[counted_as] += 1


class ResultCache:
    """Remembers the results of a function in a temporary file, because they may not fit in memory."""

    def __init__(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self.database = sqlite3.connect(path)
        self.database.execute("PRAGMA journal_mode = OFF")
        self.database.execute("CREATE TABLE results (key TEXT PRIMARY KEY, result BLOB)")
        self.is_last_pass = False  # New results need not be kept then.

    def get(self, key: str, compute: Callable[[], _Content]) -> _Content:
        key = key.encode(errors="backslashreplace").decode()  # A file's name may not be valid Unicode.
        if row := self.database.execute("SELECT result FROM results WHERE key = ?", [key]).fetchone():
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
        self.paths = ["read()"] if function else asked.text or ["text"]  # the fields that are read
        self.unused: list[str] = []
        self.has_layout = False
        # One of the first records that is not simple may change how the simple ones are understood.
        texts = [records.simple_text(sample, asked, labels) for sample in samples]
        self.is_simple = any(texts) and None not in texts
        domain_field = labels[0]
        if domain_field and samples and not function and all(value_at(each, domain_field) is None for each in samples):
            names = ", ".join(records.values_by_path(samples))
            raise UserError(f"{file.path} has no field {domain_field}. Its fields are {names:.1000}")

    def read(self, record: Record, where: str) -> _Content:
        text = records.simple_text(record, self.asked, self.labels) if self.is_simple else None
        if text is not None:
            self._mention_unused_fields(record)
            return text

        from extras.records.layouts import Layout

        if not self.has_layout:
            self.layout = Layout(self.samples or [record], str(self.file.path), self.asked, self.labels)
            self.has_layout = True
        content = self.layout.read(record, where)
        self.paths = self.layout.fields.paths
        return content

    def _mention_unused_fields(self, record: Record) -> None:
        known = {path.lower() for path in [*self.paths, *self.labels, *self.unused]}
        new = list(dict.fromkeys(path for path, _ in records.leaves(record) if path.lower() not in known))
        if new and len(self.unused) < 30:
            self.unused += new
            note_once(f"not used: {', '.join(new)}")


def _has_lists_in_strings(head: list[tuple[str, object]]) -> bool:
    """Whether a field of most of these records looks like JSON, as a conversation does in a cell of a table."""
    samples = [record for _, record in head if isinstance(record, dict)]
    looks_like_json: Counter[str] = Counter()
    for record in samples:
        for key, value in record.items():
            if isinstance(value, str) and value not in ("", "[]"):
                looks_like_json[key] += 1 if value.startswith(("[", "{")) else -1
    return bool(+looks_like_json)


def _call_checked(read: Callable, record: Record, where: str) -> _Content:
    """Call the user's read(), and say where it went wrong."""
    try:
        result = read(record)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[:2][-1]
        fault = f"read() fails at {frame.filename}, line {frame.lineno}, with {type(error).__name__}: {error}"
        raise UserError(f"{where}: {fault}. The record is {brief.repr(record):.1000}") from None
    if result is None or isinstance(result, str):
        return result

    from extras.records.turns import turn_list

    if not turn_list(result):
        wanted = "a text, None, or a list of turns such as {'role': 'user', 'content': 'Hi'}"
        raise UserError(f"{where}: read() must return {wanted}, and not {brief.repr(result):.300}")
    return result
