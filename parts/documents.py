"""Documents as a stream of bounded chunks, so that none has to fit in memory."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

SEPARATOR = "<|endoftext|>"
CHUNK_CHARS = 2**18
_HELD_CHARS = 2**22
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)

Bookmark = tuple[int, int, int]  # the file, the documents before this one in it, and the chunks before this one
Turn = tuple[str, str]  # a role (system, user or assistant), and what it says


class Chunk(NamedTuple):
    text: str
    first: bool  # of its document
    domain: str = ""
    bookmark: Bookmark = (0, 0, 0)  # where a reader can begin, to give this chunk first
    turns: tuple[Turn, ...] = ()  # of a conversation, which is always one chunk; `text` is then all that they say
    learnt: tuple[bool, ...] = ()  # of each reply, unless all are
    where: str = ""  # a record's file and line, for messages


def excerpt(text: str, length: int = 100) -> str:
    """The start of a text, in quotes, on one line and with control characters spelt out."""
    return repr(text[:length] + "..." if len(text) > length else text)


def cut_document(pieces: Iterable[str]) -> Iterator[str]:
    """One document's chunks. The cuts depend on the text alone, not on how it arrived."""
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
    """Each piece with the number of its document. A blank document is one empty piece."""
    number, has_text, held = 0, False, ""
    for block in blocks:
        *ended, held = (held + block).split(SEPARATOR)
        for piece in ended:
            yield number, piece.strip() if number and not has_text else piece.rstrip()
            number, has_text = number + 1, False
        held = held.lstrip() if number and not has_text else held
        # The end may be the start of a separator, so it waits for the next block, with the whitespace before it.
        if safe := max(len(held[: -len(SEPARATOR)].rstrip()), len(held) - _HELD_CHARS):
            yield number, held[:safe]
            has_text, held = True, held[safe:]
    if has_text or held or not number:
        yield number, held if has_text or held.strip() else ""
