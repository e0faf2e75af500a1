"""Opening a stored tokenizer of any kind."""

from parts.errors import UserError
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.characters import Characters
from parts.tokenizers.sentencepiece import SentencePiece


def load_tokenizer(kind: str, blob: bytes) -> Tokenizer:
    """The inverse of `Tokenizer.state`."""
    try:
        if kind == "lengthmax":
            from parts.tokenizers.lengthmax import LengthMax

            return LengthMax(blob)
        if kind == "huggingface":
            from parts.tokenizers.huggingface import HuggingFaceTokenizer

            return HuggingFaceTokenizer(blob)
        return {"sentencepiece": SentencePiece, "char": Characters}[kind](blob)
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"the {kind} tokenizer cannot be read: its file is damaged or of another kind.") from None
