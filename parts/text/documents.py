"""Documents as a stream of bounded chunks, so that none has to fit in memory."""

import hashlib
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

SEPARATOR = "<|endoftext|>"
CHUNK_CHARS = 2**18
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)

Bookmark = tuple[int, int, int]  # the file, the documents before this one in it, and the chunks before this one


class Chunk(NamedTuple):
    text: str
    first: bool  # of its document
    domain: str = ""
    bookmark: Bookmark = (0, 0, 0)  # where a reader can begin, to give this chunk first


def content_hash(text: str) -> int:
    """64 bits. A document is known by the hash of its first chunk."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def excerpt(text: str, length: int = 100) -> str:
    """The start of a text, in quotes, on one line and with control characters spelt out."""
    return repr(text[:length] + "..." if len(text) > length else text)


def cut_document(pieces: Iterable[str]) -> Iterator[str]:
    """One document's chunks; none if it is blank. The cuts depend on the text alone, not on how it arrived."""
    blank_start: list[bytes] | None = []  # compressed: there is no limit to how much whitespace there may be
    for chunk in _cut(pieces):
        if blank_start is not None and chunk.isspace():
            blank_start.append(zlib.compress(chunk.encode()))
            continue
        yield from (zlib.decompress(held).decode() for held in blank_start or ())
        blank_start = None
        yield chunk


def _cut(pieces: Iterable[str]) -> Iterator[str]:
    text = ""
    for piece in pieces:
        text, start = text + piece, 0
        while len(text) - start > CHUNK_CHARS:  # before a space, BPE gives the tokens that it would without the cut
            word_end = _LAST_WORD_END.match(text, start + CHUNK_CHARS // 2, start + CHUNK_CHARS)
            end = word_end.end() if word_end else start + CHUNK_CHARS
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def split_documents(blocks: Iterable[str]) -> Iterator[Iterator[str]]:
    """The documents of a plain text, each as pieces, without the separators and the whitespace beside them."""
    for _, pieces in groupby(_numbered_pieces(blocks), key=lambda numbered: numbered[0]):
        yield (piece for _, piece in pieces)


def _numbered_pieces(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    number, after_separator = 0, False
    whitespace: list[bytes] = []  # held back until it is known whether a separator follows
    for block in _with_whole_separators(blocks):
        *ended, open_piece = block.split(SEPARATOR)
        for index, piece in enumerate([*ended, open_piece]):
            piece = piece.lstrip() if after_separator else piece
            if body := piece.rstrip():
                yield from ((number, zlib.decompress(held).decode()) for held in whitespace)
                yield number, body
                whitespace, after_separator = [], False
            if index < len(ended):
                yield number, ""
                number, whitespace, after_separator = number + 1, [], True
            elif len(body) < len(piece):
                whitespace.append(zlib.compress(piece[len(body) :].encode()))
    yield from ((number, zlib.decompress(held).decode()) for held in whitespace)
    if number == 0:
        yield number, ""


def _with_whole_separators(blocks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        block = rest + block
        start = block.rfind("<", 1 - len(SEPARATOR))
        may_begin_one = start >= 0 and SEPARATOR.startswith(block[start:])
        block, rest = (block[:start], block[start:]) if may_begin_one else (block, "")
        yield block
    yield rest
