"""Opening a stored tokenizer of any kind."""

from pathlib import Path

from parts.errors import UserError
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.stored import StoredTokenizer

_CLASSES = {"sentencepiece": "SentencePiece", "char": "Characters", "lengthmax": "LengthMax", "numbers": "Numbers"}
_CLASSES["huggingface"] = "HuggingFaceTokenizer"


def load_tokenizer(kind: str, blob: bytes) -> Tokenizer:
    """The inverse of `Tokenizer.state`. Only the file of that kind is imported."""
    try:
        name, file = _CLASSES[kind], "characters" if kind == "char" else kind
        return getattr(__import__(f"parts.tokenizers.{file}", fromlist=[name]), name)(blob)
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"the {kind} tokenizer cannot be read: its file is damaged or of another kind.") from None


def opened(stored: StoredTokenizer) -> Tokenizer:
    return stored if isinstance(stored, Tokenizer) else load_tokenizer(**stored.state())


def open_and_compare(stored: StoredTokenizer, fingerprint: str, folder: Path) -> Tokenizer:
    """For a dataset whose checksum does not vouch for the file: its ids may still mean the same."""
    tokenizer = opened(stored)
    if tokenizer.fingerprint != fingerprint:
        raise UserError(f"the tokenizer in {folder} is not the one that made its shards. Restore it, or prepare again.")
    return tokenizer
