"""A stand-in for token ids that came without a tokenizer. It writes each id as its number."""

import json

import numpy as np

from parts.errors import UserError
from parts.tokenizer import Tokenizer


class Numbers(Tokenizer):
    """The blob is the size of the vocabulary, in JSON."""

    kind = "numbers"
    boundary_id = None
    special_ids = {}
    dummy_prefix = True

    def __init__(self, blob: bytes) -> None:
        super().__init__(blob)
        self.pieces = [b" %d" % index for index in range(json.loads(blob))]

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray:
        words = text.split()
        if not all(word.isdecimal() and int(word) < self.vocab_size for word in words):
            raise UserError(
                "this model's data came without a tokenizer, so there is no text for its ids. "
                f"Write them as numbers below {self.vocab_size}, with spaces between."
            )
        return np.array([int(word) for word in words], np.int32)
