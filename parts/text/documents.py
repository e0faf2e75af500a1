"""Documents as a stream of bounded chunks, so that none has to fit in memory."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

SEPARATOR = "<|endoftext|>"
CHUNK_CHARS = 2**18
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)

Bookmark = tuple[int, int, int]  # the file, the documents before this one in it, and the chunks before this one
Turn = tuple[str, str]  # a role (system, user or assistant), and what it says


class Chunk(NamedTuple):
    text: str
    first: bool  # of its document
    domain: str = ""
    bookmark: Bookmark = (0, 0, 0)  # where a reader can begin, to give this chunk first
    turns: tuple[Turn, ...] = ()  # of a conversation, which is always one chunk; `text` is then all that they say
    where: str = ""  # a conversation's file and line, for messages

    def identity(self) -> int:
        """64 bits by which a document is known: of its first chunk, or of a conversation's opening prompt."""
        text = next(said for role, said in self.turns if role == "user").strip() if self.turns else self.text
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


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
    number, has_text = 0, False
    # Whitespace waits here until it is known whether a separator follows. There may be any amount of it.
    with SpooledTemporaryFile(CHUNK_CHARS, "w+", encoding="utf-8", newline="") as whitespace:

        def release() -> Iterator[tuple[int, str]]:
            whitespace.seek(0)
            while held := whitespace.read(CHUNK_CHARS):
                yield number, held

        for block in _with_whole_separators(blocks):
            for index, piece in enumerate(block.split(SEPARATOR)):
                if index:
                    if not has_text:
                        yield number, ""
                    number, has_text = number + 1, False
                if number and not has_text:
                    piece = piece.lstrip()
                if body := piece.rstrip():
                    if not index:
                        yield from release()
                    yield number, body
                    has_text = True
            if index or body:
                whitespace.seek(0)
                whitespace.truncate()
            whitespace.write(piece[len(body) :])
        if has_text:
            yield from release()
        elif number == 0:
            yield number, ""


def _with_whole_separators(blocks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        block, rest = rest + block, ""
        start = block.rfind("<", 1 - len(SEPARATOR))
        if start >= 0 and SEPARATOR.startswith(block[start:]):
            block, rest = block[:start], block[start:]
        yield block
    yield rest
