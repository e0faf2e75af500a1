"""Opening a stored tokenizer of any kind."""

from parts.errors import UserError
from parts.tokenizers.base import Tokenizer

_CLASSES = {"sentencepiece": "SentencePiece", "char": "Characters", "lengthmax": "LengthMax", "numbers": "Numbers"}
_CLASSES["huggingface"] = "HuggingFaceTokenizer"


def load_tokenizer(kind: str, blob: bytes) -> Tokenizer:
    """The inverse of `Tokenizer.state`. Only the file of that kind is imported."""
    try:
        name, file = _CLASSES[kind], "characters" if kind == "char" else kind
        return getattr(__import__(f"parts.tokenizers.{file}", fromlist=[name]), name)(blob)
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"the {kind} tokenizer cannot be read: its file is damaged or of another kind.") from None
