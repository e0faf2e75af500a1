"""A tokenizer with one id for each character."""

import json

import numpy as np

from parts.errors import UserError
from parts.tokenizers.base import Tokenizer


class Characters(Tokenizer):
    """The blob is a JSON list with a character for each id, and "" for the boundary if there is one."""

    kind = "char"

    def __init__(self, blob: bytes) -> None:
        super().__init__(blob)
        characters = json.loads(blob)
        self.pieces = [character.encode() for character in characters]
        self.boundary_id = characters.index("") if "" in characters else None
        self.special_ids = {} if self.boundary_id is None else {"<s>": self.boundary_id}
        ids = {ord(character): index for index, character in enumerate(characters) if character}
        self._table = np.full(max(ids) + 2, -1, np.int32)  # the last entry answers for all higher code points
        self._table[list(ids)] = list(ids.values())

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray:
        ids = self._table.take(np.frombuffer(text.encode("utf-32-le"), "<u4"), mode="clip")
        if (ids < 0).any():
            unknown = text[ids.argmin()]
            raise UserError(
                f"this character tokenizer has no id for {unknown!r} (U+{ord(unknown):04X}). "
                "Leave the character out, or prepare the data with --tokenizer=bpe, which takes any text."
            )
        return ids
