import io
import random

import pytest
import sentencepiece
from helpers import AWKWARD, stories

from parts import documents
from parts.documents import SEPARATOR, cut_document, split_documents
from parts.errors import UserError
from parts.tokenizer import Decoder, SentencePiece, load_tokenizer
from parts.vocabulary import character_tokenizer, train_bpe

SAMPLE = stories(300) + ["def f():\n    if x:\n        return 1\n\n"] * 30


def random_texts(count, parts):
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=rng.randint(0, 25))) for _ in range(count)]


WORDS = ["The wren", " found", " a red ball", " ", "   ", "\n", "\t", "\r"]
TEXTS = AWKWARD + random_texts(300, AWKWARD + WORDS * 3 + [chr(code) for code in range(1, 0xD000, 997)])


@pytest.fixture(scope="module")
def tokenizers():
    characters = character_tokenizer(set("".join(TEXTS)), with_boundary=True)
    return {"bpe": train_bpe(SAMPLE, 400), "char": characters}


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_any_text_round_trips_whole_in_parts_and_streamed(tokenizers, kind):
    assert_round_trips(tokenizers[kind])


def assert_round_trips(trained):
    tokenizer = load_tokenizer(**trained.state())
    for text in TEXTS:
        assert tokenizer.decode(tokenizer.encode(text)) == text
        cut, decoder = len(text) // 2 + 1, Decoder(tokenizer)
        ids = [
            tokenizer.boundary_id,
            *tokenizer.encode(text[:cut]),
            *tokenizer.encode(text[cut:], starts_document=False),
        ]
        assert "".join(map(decoder.push, ids)) == text


def test_bpe_is_sentencepieces_own_with_llamas_ids(tokenizers):
    bpe = tokenizers["bpe"]
    theirs = sentencepiece.SentencePieceProcessor(model_proto=bpe.blob)
    assert theirs.id_to_piece([0, 1, 2, 3, 258]) == ["<unk>", "<s>", "</s>", "<0x00>", "<0xFF>"]
    for text in [text for text in TEXTS + SAMPLE if "\u2581" not in text]:
        assert bpe.encode(text).tolist() == theirs.encode(text)
    assert {b"\n", b"    "} <= set(bpe.pieces[259:])


@pytest.mark.parametrize("text", ["x" * 100_000, "".join(map(chr, range(0x4E00, 0x6000))), "\t\t\t", "a"], ids=range(4))
def test_bpe_trains_on_awkward_corpora(text):
    for size in (261, 300):
        bpe = train_bpe([text], size)
        assert bpe.vocab_size <= size and bpe.decode(bpe.encode(text[:999] + " b")) == text[:999] + " b"


def test_a_foreign_sentencepiece_model_encodes_as_it_does_itself():
    model = io.BytesIO()
    options = {"vocab_size": 60, "bos_id": -1, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(SAMPLE), model_writer=model, **options)
    tokenizer = SentencePiece(model.getvalue())
    assert tokenizer.boundary_id == tokenizer.model.eos_id()
    assert tokenizer.encode("The  wren a b ").tolist() == tokenizer.model.encode("The  wren a b ")


def test_an_unseen_character_is_named():
    with pytest.raises(UserError, match="U.1F426"):
        character_tokenizer(set("ab"), False).encode("a\U0001f426")


def in_blocks(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, 30)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def test_splitting_does_not_depend_on_where_blocks_end():
    rng = random.Random(0)
    for text in random_texts(1500, [SEPARATOR, SEPARATOR[:5], "<", " ", "\n", "a", "b c"]):
        *ended, last = text.split(SEPARATOR)
        expected = [ended[0].rstrip(), *map(str.strip, ended[1:]), last.lstrip()] if ended else [last]
        found = ["".join(pieces) for pieces in split_documents(in_blocks(text, rng))]
        assert list(filter(None, found)) == list(filter(str.strip, expected))


def test_chunks_depend_on_the_text_alone_and_keep_bpes_tokens(tokenizers, monkeypatch):
    monkeypatch.setattr(documents, "CHUNK_CHARS", 40)
    rng, bpe = random.Random(0), tokenizers["bpe"]
    for text in random_texts(300, [*WORDS, " " * 50, "x" * 50]):
        chunks = list(cut_document([text]))
        assert chunks == list(cut_document(in_blocks(text, rng))) and all(len(chunk) <= 40 for chunk in chunks)
        assert "".join(chunks) == text
    for text in stories(30):
        ids = [token for index, chunk in enumerate(cut_document([text])) for token in bpe.encode(chunk, index == 0)]
        assert ids == bpe.model.encode(text)


def test_names_mean_special_tokens_only_when_asked(tokenizers):
    for tokenizer in tokenizers.values():
        first, second = tokenizer.encode("a").tolist(), tokenizer.encode("The wren").tolist()
        assert tokenizer.encode("a<s>The wren", special_tokens=True).tolist() == [
            *first,
            tokenizer.boundary_id,
            *second,
        ]
        assert tokenizer.boundary_id not in tokenizer.encode("a<s>The wren")


def test_ids_without_a_tokenizer_are_written_as_numbers():
    tokenizer = load_tokenizer("numbers", b"30")
    assert tokenizer.encode("7 29\n0").tolist() == [7, 29, 0] and tokenizer.decode([7, 29, 0]) == "7 29 0"
    with pytest.raises(UserError, match="no text for its ids"):
        tokenizer.encode("30")


def test_a_tokenizer_of_an_unknown_kind_is_refused_and_not_read_as_characters():
    with pytest.raises(UserError, match="no tokenizer of the kind wordpiece"):
        load_tokenizer("wordpiece", character_tokenizer(set("abc"), with_boundary=False).blob)
