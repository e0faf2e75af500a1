"""Each of our tokenizers, built again from the parts of Hugging Face's `tokenizers` library."""

import json
from typing import TYPE_CHECKING

from parts.errors import import_extra
from parts.interop.boundary import expects_boundary
from parts.interop.exporters import Export, is_llama_bpe, refuse
from parts.tokenizers.base import Tokenizer
from parts.tokenizers.huggingface import BYTE_LETTERS, HuggingFaceTokenizer
from parts.tokenizers.lengthmax import longest_match_pattern
from parts.tokenizers.sentencepiece import SentencePiece

if TYPE_CHECKING:
    import tokenizers
else:
    tokenizers = import_extra("tokenizers", "--format=hf")

_SPECIALS = ["<unk>", "<s>", "</s>"]


def build_encoder(export: Export) -> tokenizers.Tokenizer:
    tokenizer = export.tokenizer
    if isinstance(tokenizer, HuggingFaceTokenizer):
        encoder = tokenizers.Tokenizer.from_str(json.dumps(tokenizer.definition))
    elif is_llama_bpe(tokenizer):
        encoder = _from_sentencepiece(tokenizer, tokenizer.prefix_rule if export.chat_template else "each")
    elif tokenizer.kind == "lengthmax":
        encoder = _from_lengthmax(tokenizer)
    else:
        is_lossy = tokenizer.kind == "sentencepiece"
        feature = "a sentencepiece model other than lossless BPE" if is_lossy else f"this {tokenizer.kind} tokenizer"
        refuse("hf", {feature: tokenizer.kind != "char"})
        encoder = _from_characters(tokenizer)
    if tokenizer.boundary_id is not None and expects_boundary(tokenizer, export.trained_here):
        boundary = encoder.id_to_token(tokenizer.boundary_id)
        encoder.post_processor = tokenizers.processors.TemplateProcessing(
            single=[boundary, "$A"],
            pair=[boundary, "$A", boundary, "$B"],
            special_tokens=[(boundary, tokenizer.boundary_id)],
        )
    return encoder


def _from_sentencepiece(tokenizer: SentencePiece, prefix_rule: str) -> tokenizers.Tokenizer:
    # Spaces stay spaces, so that a literal U+2581 is spelt in bytes, as here.
    words = [piece.decode() for piece in tokenizer.pieces[259:]]
    byte_names = [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {word: index for index, word in enumerate(_SPECIALS + byte_names + words)}
    merges = []
    for word in sorted(words, key=lambda word: -tokenizer.model.get_score(vocab[word])):
        for cut in range(1, len(word)):
            if word[:cut] in vocab and word[cut:] in vocab:
                merges.append((word[:cut], word[cut:]))
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if prefix_rule == "each":
        encoder.normalizer = tokenizers.normalizers.Prepend(" ")
    else:
        encoder.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(" ", prefix_rule, split=False)
    decoders = tokenizers.decoders
    encoder.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    encoder.add_special_tokens(_SPECIALS)
    return encoder


def _from_lengthmax(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    words = ["".join(BYTE_LETTERS[byte] for byte in piece) for piece in tokenizer.pieces[3:]]
    refuse("hf", {f"a lengthmax entry spelt {word}": word in words for word in _SPECIALS})
    vocab = {word: index for index, word in enumerate(_SPECIALS + words)}
    encoder = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    splitters = tokenizers.pre_tokenizers
    as_letters = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    longest_match = splitters.Split(tokenizers.Regex(longest_match_pattern(sorted(words))), "isolated")
    encoder.pre_tokenizer = splitters.Sequence([as_letters, longest_match])
    encoder.decoder = tokenizers.decoders.ByteLevel()
    encoder.add_special_tokens(_SPECIALS)
    return encoder


def _from_characters(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    vocab = {piece.decode() or "<s>": index for index, piece in enumerate(tokenizer.pieces)}
    # "<unk>" has no id, so an unknown character is an error there too.
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="<unk>"))
    encoder.decoder = tokenizers.decoders.Fuse()
    if "<s>" in vocab:
        encoder.add_special_tokens(["<s>"])
    return encoder
