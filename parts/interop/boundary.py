"""Whether other programs should put the boundary token before a text."""

import json

from parts.tokenizers.base import Tokenizer
from parts.tokenizers.huggingface import HuggingFaceTokenizer


def expects_boundary(tokenizer: Tokenizer, trained_here: bool) -> bool:
    """In training here, it stands before every document. A model from elsewhere keeps its own tokenizer's way."""
    if tokenizer.boundary_id is None:
        return False
    if trained_here or not isinstance(tokenizer, HuggingFaceTokenizer):
        return True
    return '"SpecialToken"' in json.dumps(tokenizer.definition.get("post_processor"))
