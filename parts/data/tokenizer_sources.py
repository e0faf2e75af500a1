"""Taking a tokenizer from a file, a dataset, a run or a Hugging Face model."""

from pathlib import Path

from parts.data.datasets import find_dataset, open_dataset
from parts.errors import UserError, note
from parts.tokenizers.base import MAX_VOCAB, Tokenizer
from parts.tokenizers.loading import load_tokenizer

TRAINABLE = ("bpe", "char", "lengthmax")


def existing_tokenizer(name: str) -> Tokenizer:
    """A sentencepiece .model file, a dataset, a run or checkpoint, or a Hugging Face folder or name."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".pt":
        tokenizer = load_tokenizer("sentencepiece", path.read_bytes())
    elif find_dataset(name):
        tokenizer = open_dataset(name)[0]
    elif path.is_file() or (path / "latest.pt").is_file() or (path / "best.pt").is_file():
        from parts.checkpoint_file import read_file_or_run

        tokenizer = load_tokenizer(**read_file_or_run(path)["tokenizer"])
    elif path.suffix in (".model", ".pt") or (not path.exists() and name.count("/") > 1):
        raise UserError(f"there is no tokenizer at {name}. Check the path, or use one of: {', '.join(TRAINABLE)}")
    else:
        from parts.tokenizers.hf_folder import import_tokenizer

        tokenizer = import_tokenizer(name.removeprefix("hf:"))
    if tokenizer.vocab_size > MAX_VOCAB:
        raise UserError(
            f"{name} has {tokenizer.vocab_size:,} ids, and uint16 shards hold at most {MAX_VOCAB:,}. "
            "Choose a model with a smaller vocabulary."
        )
    awkward = "  a\n\n\tb  \ufb01 \U0001f426"
    if tokenizer.kind != "char" and tokenizer.decode(tokenizer.encode(awkward)) != awkward:
        note(f"warning: {name} does not give back all text exactly (spaces, newlines or rare characters)")
    return tokenizer
