"""An input, whether files or a Hub dataset, as one stream of documents."""

import codecs
import hashlib
import lzma
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from parts.errors import UserError
from parts.text.documents import SEPARATOR, Chunk, cut_document, split_documents
from parts.text.fields import choose_text_field, field_of
from parts.text.files import UNDECODABLE, find_files, format_of, open_text, standard_library
from parts.text.records import Broken, read_records

_BLOCK_CHARS = 2**20


@dataclass
class Reading:
    text_field: str = ""  # the field of JSON, CSV or Parquet records that holds the text; found if not given
    encoding: str = ""  # of files without a byte-order mark, such as cp1252; UTF-8 if not given
    skip_bad: bool = False  # count and skip broken records and undecodable lines, instead of stopping


class Reader:
    """Reads the same chunks each time. After a pass, `skipped` counts what was left out, by reason."""

    def __init__(self, inputs: str | list[str], options: Reading, domain_field: str = "", out_dir: Path | None = None):
        self.options, self.domain_field = options, domain_field
        self.skipped_files: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        try:
            codecs.lookup(options.encoding or "utf-8")
        except LookupError:
            raise UserError(f"there is no encoding {options.encoding}. Try utf-8, cp1252, latin-1 or utf-16.") from None
        self.hub, self.files = None, [] if inputs else standard_library()
        if isinstance(inputs, str) and inputs.startswith("hf:"):
            from parts.text.hub import HubDataset

            self.hub = HubDataset(inputs)
        elif inputs:
            for pattern in [inputs] if isinstance(inputs, str) else inputs:
                self.files += find_files(str(pattern), self.skipped_files, options.encoding, out_dir)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.hub and self.hub.name, [format_of(path) for path in self.files])).encode())
        for path in self.files:
            digest.update(f"{path.stat().st_size} ".encode())
            with open(path, "rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
        return digest.hexdigest()[:32]

    def chunks(self, bookmark: Any = None) -> Iterator[Chunk]:
        """From the start, or from the chunk with this bookmark: (file, documents before it, chunks before it)."""
        first_file, first_document, first_chunk = bookmark or (0, 0, 0)
        self.skipped = Counter(self.skipped_files)
        yield from islice(self.chunks_of_file(first_file, first_document), first_chunk, None)
        for file in range(first_file + 1, self.file_count):
            yield from self.chunks_of_file(file)

    @property
    def file_count(self) -> int:
        return self.hub.file_count if self.hub else len(self.files)

    def chunks_of_file(self, file: int, first_document: int = 0) -> Iterator[Chunk]:
        for number, (pieces, domain) in islice(enumerate(self._documents(file)), first_document, None):
            index = -1
            for index, text in enumerate(cut_document(pieces or ())):
                yield Chunk(text, index == 0, domain, (file, number, index))
            if index < 0 and pieces is not None:
                self.skipped["blank documents"] += 1

    def _documents(self, file: int) -> Iterator[tuple[Iterable[str] | None, str]]:
        if self.hub:
            return self._from_records(
                ((f"row {n}", row) for n, row in enumerate(self.hub.rows(file), 1)), self.hub.name
            )
        path = self.files[file]
        if format_of(path) != "text":
            return self._from_records(_naming_damage(read_records(path, self.options.encoding), path), path)
        if self.domain_field:
            raise UserError(f"{path} is plain text, which has no field {self.domain_field}. Use JSON, CSV or Parquet.")
        return ((pieces, "") for pieces in split_documents(_naming_damage(self._text_blocks(path), path)))

    def _text_blocks(self, path: Path) -> Iterator[str]:
        line = 1
        with open_text(path, self.options.encoding) as file:
            while block := file.read(_BLOCK_CHARS) + file.readline(_BLOCK_CHARS):
                lines_here = block.count("\n")
                if UNDECODABLE in block:
                    lines = block.split("\n")
                    for offset in [i for i, text in enumerate(lines) if UNDECODABLE in text]:
                        self._reject(f"{path}, line {line + offset}", "undecodable bytes", "undecodable lines")
                        lines[offset] = SEPARATOR if SEPARATOR in lines[offset] else ""
                    block = "\n".join(lines)
                line += lines_here
                yield block

    def _from_records(
        self, records: Iterator[tuple[str, Any]], source: object
    ) -> Iterator[tuple[list[str] | None, str]]:
        """One item for each record: its text, or None where it has none to give."""
        head: list[tuple[str, Any]] = []
        head_chars = 0
        while len(head) < 200 and head_chars < 2**22 and (item := next(records, None)):
            head.append(item)
            head_chars += len(str(item[1]))
        name = self.options.text_field
        for position, record in chain(head, records):
            text, domain = record, "none" if self.domain_field else ""
            if isinstance(record, dict) and record:
                if head:
                    samples = [r for _, r in head if isinstance(r, dict) and r] or [record]
                    name, head = choose_text_field(samples, name, self.domain_field, source), []
                text = field_of(record, name)
                if self.domain_field and (value := field_of(record, self.domain_field)) is not None:
                    domain = str(value).strip() or domain
            if text is None or text == {}:
                self.skipped["records without text"] += 1
            elif fault := _fault_of(text):
                self._reject(f"{source}, {position}", fault, "broken records")
            else:
                yield [text.replace("\r\n", "\n").replace("\r", "\n")], domain
                continue
            yield None, domain

    def _reject(self, where: str, fault: str, counted_as: str) -> None:
        if not self.options.skip_bad:
            way_out = "Name the file's --encoding (cp1252, perhaps)" if "undecodable" in fault else "Repair it"
            raise UserError(f"{where}: {fault}. {way_out}, or leave such parts out with --skip_bad.")
        self.skipped[counted_as] += 1


def _fault_of(text: Any) -> str | None:
    if isinstance(text, Broken):
        return text
    if not isinstance(text, str):
        return f"the text is of type {type(text).__name__}, not a string"
    try:
        text.encode()
    except UnicodeEncodeError:
        return "undecodable bytes" if UNDECODABLE in text else "half of a UTF-16 surrogate pair"
    return None


def _naming_damage(items: Iterator[Any], path: Path) -> Iterator[Any]:
    try:
        yield from items
    except (OSError, EOFError, ValueError, RecursionError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot read {path}: {error}. It may be damaged or cut short: get it again.") from None
