"""Documents as a stream of bounded chunks, so that none has to fit in memory."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

SEPARATOR = "<|endoftext|>"
CHUNK_CHARS = 2**18
_MAX_BUFFERED_CHARS = 2**22
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)

Bookmark = tuple[int, int, int]  # the indices of a file, of a document in that file, and of a chunk in that document
Turn = tuple[str, str]  # a role (system, user or assistant), and its message


class Chunk(NamedTuple):
    text: str
    first: bool  # Whether this chunk starts its document.
    domain: str = ""
    bookmark: Bookmark = (0, 0, 0)  # A reader that starts here yields this chunk first.
    turns: tuple[Turn, ...] = ()  # A conversation is always one chunk, and `text` then holds all of its messages.
    learnt: tuple[bool, ...] = ()  # Whether to train on each reply. Empty means on all of them.
    where: str = ""  # Messages name a record by this file and line.


def excerpt(text: str, length: int = 100) -> str:
    """The start of a text, in quotes, on one line and with control characters spelt out."""
    return repr(text[:length] + "..." if len(text) > length else text)


def cut_document(pieces: Iterable[str]) -> Iterator[str]:
    """Cuts one document into chunks. The cuts depend only on the text, not on the pieces in which it arrived."""
    text = ""
    for piece in pieces:
        text += piece
        start = 0
        while len(text) - start > CHUNK_CHARS:
            # Cut just before a space, where BPE gives the same tokens as it would without the cut.
            word_end = _LAST_WORD_END.match(text, start + CHUNK_CHARS // 2, start + CHUNK_CHARS)
            end = word_end.end() if word_end else start + CHUNK_CHARS
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def split_documents(blocks: Iterable[str]) -> Iterator[Iterator[str]]:
    """Yields each document of a plain text as pieces. The separators and the whitespace around them are dropped."""
    for _, pieces in groupby(_numbered_pieces(blocks), key=lambda numbered: numbered[0]):
        yield (piece for _, piece in pieces)


def _numbered_pieces(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yields (document number, piece of text). A blank document is one empty piece."""
    number = 0
    has_text = False  # Whether a piece of the current document has been yielded.
    buffer = ""
    for block in blocks:
        # Each separator ends a document. Whitespace is stripped on both sides of a separator.
        *endings, buffer = (buffer + block).split(SEPARATOR)
        for piece in endings:
            if number > 0 and not has_text:
                yield number, piece.strip()
            else:
                yield number, piece.rstrip()
            number += 1
            has_text = False
        if number > 0 and not has_text:
            buffer = buffer.lstrip()

        # The buffer may end in the start of a separator, so its end and the whitespace before that are held back.
        safe_length = len(buffer[: -len(SEPARATOR)].rstrip())
        safe_length = max(safe_length, len(buffer) - _MAX_BUFFERED_CHARS)
        if safe_length:
            yield number, buffer[:safe_length]
            has_text = True
            buffer = buffer[safe_length:]

    # What remains ends the last document. No document follows a separator at the very end.
    if has_text or buffer.strip():
        yield number, buffer
    elif buffer or number == 0:
        yield number, ""
