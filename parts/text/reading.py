"""An input, whether files or a Hub dataset, as one stream of documents or of conversations."""

import codecs
import lzma
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict, TypeVar

from parts.errors import UserError, note
from parts.text.conversations import conversation_fields, read_turns, refuse_unknown_layout, turn_list
from parts.text.documents import SEPARATOR, Bookmark, Chunk, Turn, cut_document, excerpt, split_documents
from parts.text.fields import BrokenRecord, Fields, Record, as_text, note_once, value_at
from parts.text.files import UNDECODABLE, InputFile, find_files, format_by_name, hash_files, standard_library
from parts.text.json_records import json_lines, json_values
from parts.text.records import Records, columnar_records
from parts.text.tables import table_records

_BLOCK_CHARS = 2**20
_Item = TypeVar("_Item")


@dataclass
class Reading:
    text_field: str | list = ""  # of records: a name, a dotted path, or several to join; found if not given
    encoding: str = ""  # of files without a byte-order mark, such as cp1252; UTF-8 if not given
    skip_bad: bool = False  # count and skip broken records and undecodable lines, instead of stopping
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] = "auto"  # of every file
    document: Literal["auto", "line"] = "auto"  # line makes each line a document, as for names or molecules
    header_line: int | None = None  # the line of a table that names its columns; 0 if none does
    quotes: bool | None = None  # false if a table's quotation marks are text, true if they enclose fields
    special_tokens: bool = False  # a name such as <|im_end|> in a document means that token


class Layout(TypedDict):
    """How a part of the input was read."""

    file: str  # the first that was read this way
    format: str
    field: str
    conversations: bool
    start: str  # of its first document


class _Document(NamedTuple):
    pieces: Iterable[str] | None  # None for a record that was skipped
    domain: str = ""
    field: str = ""
    turns: tuple[Turn, ...] = ()
    where: str = ""


class Reader:
    """Reads the same chunks each time. After a pass, `skipped` counts what was left out, by reason."""

    def __init__(
        self,
        inputs: str | list[str],
        options: Reading,
        domain_field: str = "",
        out_dir: Path | None = None,
        commit: str = "",
    ) -> None:
        self.options, self.domain_field = options, domain_field
        self.skipped_files: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        self.layouts: list[Layout] = []
        try:
            codecs.lookup(options.encoding or "utf-8")
        except LookupError:
            raise UserError(f"there is no encoding {options.encoding}. Try utf-8, cp1252, latin-1 or utf-16.") from None
        if (options.header_line or 0) < 0:
            raise UserError("header_line must be the number of a line, or 0 for a table without a header.")
        self.hub = None
        self.files: list[InputFile] = []
        if not inputs:
            self.files = standard_library()
        elif isinstance(inputs, str) and inputs.startswith("hf:"):
            from parts.text.hub import HubDataset

            self.hub = HubDataset(inputs, commit)
        else:
            for pattern in [inputs] if isinstance(inputs, str) else inputs:
                self.files += find_files(str(pattern), options.format, options.encoding, out_dir, self.skipped_files)
        self._mention_idle_flags(inputs or "the standard library")

    def _mention_idle_flags(self, name: object) -> None:
        formats = {file.format for file in self.files}
        applies = {
            "text_field": self.hub or formats - {"text"},
            "encoding": any(
                f.encoding == self.options.encoding and f.format not in ("parquet", "arrow") for f in self.files
            ),
            "format": not self.hub,
            "header_line": formats & {"csv", "tsv"},
            "quotes": formats & {"csv", "tsv"},
        }
        for flag, has_effect in applies.items():
            if not has_effect and getattr(self.options, flag) != getattr(Reading, flag):
                read_as = ", ".join(sorted(formats)) or "a Hub dataset"
                note(f"warning: --{flag} has no effect on {name}, which is read as {read_as}")

    @property
    def file_count(self) -> int:
        return self.hub.file_count if self.hub else len(self.files)

    @property
    def holds_conversations(self) -> bool:
        """Known once the first chunk has been read."""
        return any(layout["conversations"] for layout in self.layouts)

    def fingerprint(self) -> str:
        formats = [format_by_name(file.path) for file in self.files]
        return hash_files(repr((self.hub and self.hub.name, formats)), [file.path for file in self.files])

    def chunks(self, bookmark: Bookmark | None = None) -> Iterator[Chunk]:
        """From the start, or from the chunk with this bookmark."""
        first_file, first_document, first_chunk = bookmark or (0, 0, 0)
        self.skipped = Counter(self.skipped_files)
        yield from islice(self.chunks_of_file(first_file, first_document), first_chunk, None)
        for file in range(first_file + 1, self.file_count):
            yield from self.chunks_of_file(file)

    def chunks_of_file(self, file: int, first_document: int = 0) -> Iterator[Chunk]:
        shown = False
        for number, document in islice(enumerate(self._documents(file)), first_document, None):
            pieces, domain, field, turns, where = document
            if pieces is None:
                continue
            index = -1
            for index, text in enumerate(pieces if turns else cut_document(pieces)):
                chunk = Chunk(text, index == 0, domain, (file, number, index), turns, where)
                if not shown:
                    self._show(chunk, field)
                    shown = True
                yield chunk
            if index < 0:
                self.skipped["blank documents"] += 1

    def name_of(self, file: int) -> str:
        return self.hub.name if self.hub else str(self.files[file].path)

    def _show(self, chunk: Chunk, field: str) -> None:
        """Say how the input is read, and again for a file that is read in another way."""
        name = self.name_of(chunk.bookmark[0])
        format = "hf" if self.hub else self.files[chunk.bookmark[0]].format
        if self.layouts and self.layouts[0]["conversations"] != bool(chunk.turns):
            raise UserError(
                f"of {self.layouts[0]['file']} and {name}, one holds conversations and the other plain text. "
                "Give one kind, by a glob if need be. Two datasets can be blended in training."
            )
        if any((layout["format"], layout["field"]) == (format, field) for layout in self.layouts):
            return
        start = " ".join(f"[{role}] {said[:80]}" for role, said in chunk.turns[:3]) or chunk.text[:200]
        self.layouts.append(Layout(file=name, format=format, field=field, conversations=bool(chunk.turns), start=start))
        what = f"conversations from {field}" if chunk.turns else f"the field {field}" if field else "documents"
        if self.options.document == "line":
            if chunk.turns:
                raise UserError(f"{name} holds conversations, which --document=line cannot split. Leave it out.")
            what += ", a line each"
        if self.options.special_tokens and chunk.turns:
            note_once("warning: --special_tokens has no effect on conversations, where only the template writes them")
        note(f"reading {name} as {format}: {what}. It begins {excerpt(start, 200)}")

    def _documents(self, index: int) -> Iterator[_Document]:
        if self.hub:
            rows = ((f"row {number}", row) for number, row in enumerate(self.hub.rows(index), 1))
            return self._from_records(rows, self.hub.name)
        file = self.files[index]
        if file.format != "text":
            return self._from_records(_naming_damage(self._records(file), file.path), str(file.path))
        if self.domain_field:
            raise UserError(f"{file.path} is plain text, with no field {self.domain_field}. Use JSON, CSV or Parquet.")
        return map(_Document, self._split(_naming_damage(self._text_blocks(file), file.path)))

    def _split(self, blocks: Iterable[str]) -> Iterator[Iterator[str]]:
        if self.options.document == "line":
            blocks = (block.replace("\n", SEPARATOR) for block in blocks)
        return split_documents(blocks)

    def _text_blocks(self, file: InputFile) -> Iterator[str]:
        line = 1
        with file.open_text() as stream:
            while block := stream.read(_BLOCK_CHARS) + stream.readline(_BLOCK_CHARS):
                if UNDECODABLE in block:
                    lines = block.split("\n")
                    for offset, text in enumerate(lines):
                        if UNDECODABLE in text:
                            self.reject(f"{file.path}, line {line + offset}", self._undecodable(), "undecodable lines")
                            lines[offset] = SEPARATOR if SEPARATOR in text else ""
                    block = "\n".join(lines)
                line += block.count("\n")
                yield block

    def _records(self, file: InputFile) -> Records:
        if file.format in ("csv", "tsv"):
            return table_records(file, self.options.header_line, self.options.quotes)
        if file.format == "jsonl":
            return json_lines(file)
        return json_values(file, self._asked()) if file.format == "json" else columnar_records(file)

    def _asked(self) -> list[str]:
        given = self.options.text_field
        return [str(name) for name in (given.split(",") if isinstance(given, str) else given) if name]

    def _choose_fields(self, records: list[Record], source: str) -> tuple[list[str], bool]:
        """The fields to read, and whether they make conversations."""
        fields, asked = Fields(records, source, self.domain_field), self._asked()
        if ",".join(asked) in fields.strings:  # a name with a comma in it
            asked = [",".join(asked)] if asked else []
        for name in filter(None, [*asked, self.domain_field]):
            fields.require(name)
        conversation = conversation_fields(records, fields, asked)
        chosen = conversation or asked or [fields.text_field()]
        if not asked and not conversation:
            refuse_unknown_layout(chosen[0], records, fields)
            fields.refuse_split_words(chosen[0], records)
        if not asked:
            fields.mention_others(chosen)
        return chosen, bool(conversation)

    def _from_records(self, records: Records, source: str) -> Iterator[_Document]:
        """A document for each record, or several if it has separators."""
        records = ((at, {"messages": r} if isinstance(r, list) and turn_list(r) else r) for at, r in records)
        head: list[tuple[str, object]] = []
        head_chars = 0
        while len(head) < 200 and head_chars < 2**22 and (item := next(records, None)):
            head.append(item)
            head_chars += len(str(item[1]))
        paths: list[str] = []
        are_conversations, field = False, ""
        for position, record in chain(head, records):
            domain = "none" if self.domain_field else ""
            if isinstance(record, dict) and record:
                if not paths:
                    samples = [sample for _, sample in head if isinstance(sample, dict) and sample]
                    paths, are_conversations = self._choose_fields(samples or [record], source)
                    field = ",".join(paths)
                if self.domain_field and (value := value_at(record, self.domain_field)) is not None:
                    domain = str(value).strip() or domain
            elif not paths and record and not isinstance(record, BrokenRecord) and self.options.text_field:
                note_once(f"warning: --text_field has no effect on those records of {source} that have no fields")
            try:
                text, turns = self._content(record, paths, are_conversations)
            except BrokenRecord as fault:
                self.reject(f"{source}, {position}", str(fault))
                yield _Document(None)
                continue
            if text is None:
                self.skipped["records without text"] += 1
                yield _Document(None)
            elif not turns and (SEPARATOR in text or self.options.document == "line"):
                parts = ["".join(pieces) for pieces in self._split([text])]
                yield from (_Document([part], domain, field) for part in parts if part)
            else:
                yield _Document([] if text.isspace() else [text], domain, field, turns, f"{source}, {position}")

    def _content(self, record: object, paths: list[str], is_conversation: bool) -> tuple[str | None, tuple[Turn, ...]]:
        if isinstance(record, BrokenRecord):
            raise record
        if record is None or record == {}:
            return None, ()
        if is_conversation:
            if not isinstance(record, dict):
                raise BrokenRecord("it is not a conversation, as the other records are")
            turns = tuple((role, self._cleaned(said)) for role, said in read_turns(record, paths))
            return "\n".join(f"{role}\n{said}" for role, said in turns), turns
        values = [value_at(record, path) for path in paths] if isinstance(record, dict) else [record]
        texts = [as_text(value) for value in values if value is not None]
        return (self._cleaned("\n\n".join(filter(None, texts))) if texts else None), ()

    def _cleaned(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BrokenRecord(self._undecodable() if UNDECODABLE in text else "half of a surrogate pair") from None
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def _undecodable(self) -> str:
        return f"undecodable bytes, so it is not {self.options.encoding or 'UTF-8'}"

    def reject(self, where: str, fault: str, counted_as: str = "broken records") -> None:
        if not self.options.skip_bad:
            way_out = "Name the file's --encoding" if fault.startswith("undecodable") else "Repair it"
            raise UserError(f"{where}: {fault}. {way_out}, or leave such parts out with --skip_bad.")
        self.skipped[counted_as] += 1


def _naming_damage(items: Iterator[_Item], path: Path) -> Iterator[_Item]:
    try:
        yield from items
    except (OSError, EOFError, ValueError, RecursionError, zlib.error, lzma.LZMAError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"cannot read {path}: {reason}. It may be damaged or cut short: get it again.") from None
