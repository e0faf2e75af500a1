"""A file for each format that export.py writes, and the checks that they share."""

from typing import Any

from parts.errors import UserError
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.sentencepiece import SentencePiece


def refuse(target: str, features: dict[str, Any]) -> None:
    """Fail, naming those of the `features` that are present."""
    if present := [feature for feature, is_present in features.items() if is_present]:
        raise UserError(
            f"{target} cannot represent: {'; '.join(present)}. docs/export.md lists what each format takes."
        )


def is_llama_bpe(tokenizer: Tokenizer) -> bool:
    """Whether it is a lossless sentencepiece BPE with Llama's layout of ids, which is what the targets implement."""
    if not isinstance(tokenizer, SentencePiece):
        return False
    has_layout = (
        tokenizer.pieces[:259] == [b""] * 3 + [bytes([byte]) for byte in range(256)] and tokenizer.boundary_id == 1
    )
    scores_are_ranks = all(
        tokenizer.model.get_score(i).is_integer() for i in range(tokenizer.vocab_size)
    )  # not unigram
    awkward = "  a\n\n\tb  \ufb01"
    return (
        has_layout
        and scores_are_ranks
        and tokenizer.dummy_prefix
        and tokenizer.decode(tokenizer.encode(awkward)) == awkward
    )
