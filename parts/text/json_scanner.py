"""Stepping through JSON with only a stretch of it in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from parts.errors import UserError
from parts.text.records import check_length

LONG = object()  # stands for a value that is longer than was asked for
_NOT_SPACE = re.compile(r"\S|\Z")


class Scanner:
    def __init__(self, stream: IO[str], path: Path) -> None:
        self.stream, self.path = stream, path
        self.text, self.at, self.line = "", 0, 1
        self.held = 0  # characters of the values that were read
        self.streamed = ""  # the path of the list whose items were handed out
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            if found := _NOT_SPACE.search(self.text, self.at):
                self._advance(found.start())
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._invalid(f"a {character!r} is missing" if self.peek() else "it never ends", self.line)
        self.at += 1

    def entries(self, closing: str) -> Iterator[None]:
        """Stops before each entry of the array or object that begins here. The caller reads the entry."""
        self.at += 1
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.expect(",")
        self.at += 1

    def value(self, most_chars: int = 0) -> object:
        """The next value; or LONG, without moving, if it has over `most_chars` characters."""
        self.peek()
        while True:
            try:
                value, end = self._decode(self.text, self.at)
                if end < len(self.text) - 2 or not self._read_more():  # a number may go on
                    break
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if may_be_cut and 0 < most_chars < len(self.text) - self.at:
                    return LONG
                check_length(len(self.text) - self.at, self.path, self.line)
                if not (may_be_cut and self._read_more()):
                    raise self._invalid(error.msg, line) from None
        check_length(end - self.at, self.path, self.line)
        self.held += end - self.at
        self._advance(end)
        return value

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def _read_more(self) -> bool:
        if more := self.stream.read(max(2**20, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _invalid(self, reason: str, line: int) -> UserError:
        return UserError(f"{self.path}, line {line}: invalid JSON ({reason}). What follows cannot be read: repair it.")
