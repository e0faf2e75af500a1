"""An input, whether files or a Hub dataset, as one stream of documents or of conversations."""

import lzma
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Literal, cast

from configurator import Count
from parts.errors import UserError, note
from parts.text import records
from parts.text.conversations import Content, content_of, turn_list, without_end_mark
from parts.text.documents import SEPARATOR, Bookmark, Chunk, cut_document, excerpt, split_documents
from parts.text.fields import BrokenRecord, Fields, Record, value_at
from parts.text.files import UNDECODABLE, InputFile, find_files, split_named
from parts.text.hub import HubDataset
from parts.text.layouts import Layout, split_field
from parts.text.offers import brief

_BLOCK_CHARS = 2**20
_Document = tuple[Iterable[str], Chunk]  # its text in pieces, and all else that its chunks say
_UNDECODABLE = "undecodable bytes, so it is not UTF-8"
_TABLES, _TEXTUAL, _COLUMNAR = {"csv", "tsv"}, {"jsonl", "json", "csv", "tsv"}, {"parquet", "arrow"}
_USED_BY = dict.fromkeys(("text_field", "prompt_field"), {*_TEXTUAL, *_COLUMNAR, "hf"})  # the formats that use a flag
_USED_BY |= {"header_line": _TABLES, "quotes": _TABLES, "encoding": {"text", *_TEXTUAL}}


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
        for key, users in (_USED_BY | {"format": formats - {"hf"}}).items():
            if getattr(self, key) != getattr(Reading, key) and not formats & users:
                raise UserError(f"--{key} has no effect on input read as {', '.join(sorted(formats))}. Leave it out.")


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
                    self.reject(f"{file.path}, line {line + offset}", _UNDECODABLE, "undecodable lines")
                    lines[offset] = SEPARATOR if SEPARATOR in lines[offset] else ""
                line += block.count("\n")
                yield "\n".join(lines)

    def _records(self, number: int) -> records.Records:
        file = self.files[number]
        if self.hub:
            return ((f"row {row}", record) for row, record in enumerate(self.hub.rows(number), 1))
        if file.format == "text":  # for read()
            documents = map("".join, self._split(self._text_blocks(file)))
            return ((f"document {count}", text or None) for count, text in enumerate(documents, 1))
        if file.format in ("csv", "tsv"):
            return records.table_records(file, self.options.header_line, self.options.quotes)
        if file.format == "json":
            return records.json_document(file, self.asked.paths)
        return records.json_lines(file) if file.format == "jsonl" else records.columnar_records(file)

    def _from_records(self, number: int) -> Iterator[_Document]:
        """A document for each record, or several if it has separators. One that is left out keeps its place."""
        file, layout = self.files[number], None
        found = records.with_parsed_cells((f"{file.path}, {at}", _as_record(v)) for at, v in self._records(number))
        head = records.first_few(found)
        samples = [record for _, record in head if isinstance(record, dict)]
        labels = [self.domain_field, split_field(samples)]
        for where, record in chain(head, found):
            documents = []
            try:
                if isinstance(record, BrokenRecord):
                    raise record
                if not isinstance(record, dict):
                    self.skipped["records without text"] += 1
                elif self._is_in_split(split_named(str(value_at(record, labels[1]))), number):
                    if not (layout or self.options.read):
                        layout = Layout(samples or [record], str(file.path), self.asked, labels)
                        self.unseen &= set(layout.fields.paths)
                    documents = self._from_record(record, layout, file, where)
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

    def _from_record(self, record: Record, layout: Layout | None, file: InputFile, where: str) -> list[_Document]:
        self.unseen = {path for path in self.unseen if value_at(record, path) is None}
        label = value_at(record, self.domain_field) if self.domain_field else None
        domain = self.domain_field and (("" if label is None else str(label).strip()) or "none")
        content = layout.read(record, where) if layout else _read_with(cast(Callable, self.options.read), record, where)
        field, about = ",".join(layout.fields.paths) if layout else "read()", Chunk("", True, domain, where=where)
        if not content or (isinstance(content, str) and content.isspace()):
            reason = "marked as not to be learnt" if content == [] else "without text" if layout else "dropped by read"
            self.skipped[f"records {reason}"] += 1
            return []
        if isinstance(content, str):
            self._show(file, field, text := _cleaned(content))
            is_whole = SEPARATOR not in text and self.options.document != "line"
            return [([part], about) for part in ([text] if is_whole else map("".join, self._split([text]))) if part]
        if self.options.document == "line" or self.options.special_tokens:
            raise UserError(f"{where} is a conversation. --document and --special_tokens are only for plain text.")
        turns = tuple((role, _cleaned(without_end_mark(role, text))) for role, text, _ in content)
        learnt = tuple(turn.learnt for turn in content if turn.role == "assistant")
        self.skipped["end marks spelt out after replies"] += sum(without_end_mark(r, t) != t for r, t, _ in content)
        self.skipped["replies marked as not to be learnt, which are seen and not scored"] += learnt.count(False)
        self._show(file, field, " ".join(f"[{role}] {text[:80]}" for role, text in turns[:3]), True)
        return [(["\n".join(map("\n".join, turns))], about._replace(turns=turns, learnt=() if all(learnt) else learnt))]

    def reject(self, where: str, fault: str, counted_as: str = "broken records") -> None:
        if not self.options.skip_bad:
            way_out = "Name the file's --encoding" if fault == _UNDECODABLE else "Repair it"
            fault = fault.replace("UTF-8", self.options.encoding or "UTF-8")
            raise UserError(f"{where}: {fault}. {way_out}, or leave such parts out with --skip_bad.")
        self.skipped[counted_as] += 1


def _read_with(read: Callable, record: Record, where: str) -> Content:
    """The user's own function, in place of a layout."""
    try:
        result = read(record)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[:2][-1]
        fault = f"read() fails at {frame.filename}, line {frame.lineno}, with {type(error).__name__}: {error}"
        raise UserError(f"{where}: {fault}. The record is {brief.repr(record):.1000}") from None
    if result is None or isinstance(result, str):
        return result
    if not turn_list(result):
        wanted = "a text, None, or a list of turns such as {'role': 'user', 'content': 'Hi'}"
        raise UserError(f"{where}: read() must return {wanted}, and not {brief.repr(result):.300}")
    return content_of({"turns": result}, Fields(prompt=["turns"]))


def _as_record(value: object) -> object:
    """A bare string or list gets a name. What is empty is None."""
    if value is None or isinstance(value, dict | BrokenRecord):
        return value or None
    return {"messages" if turn_list(value) else "text": value}


def _cleaned(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BrokenRecord(_UNDECODABLE if UNDECODABLE in text else "half of a surrogate pair") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
