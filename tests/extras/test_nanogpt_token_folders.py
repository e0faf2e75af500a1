"""Folders of tokens as nanoGPT, llm.c and llama2.c write them."""

import json
import pickle
import shutil

import numpy as np
import pytest
import sentencepiece
from helpers import run, stories, train

from parts.checkpoint import existing_tokenizer
from parts.datasets import open_dataset
from parts.errors import UserError

TEXT = "".join(stories(40))
TABLE = {character: index for index, character in enumerate(sorted(set(TEXT)))}
IDS = [TABLE[character] for character in TEXT]


def write_bare(folder, ids=IDS, dtype="<u2"):
    np.array(ids[:-200], dtype).tofile(folder / "train.bin")
    np.array(ids[-200:], dtype).tofile(folder / "val.bin")


def write_with_header(path, ids):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(ids)
    path.write_bytes(header.tobytes() + np.array(ids, "<u2").tobytes())


def text_of(folder, tokenizer=None):
    tokenizer, (source,) = open_dataset(str(folder), tokenizer)
    return [tokenizer.decode(split.read(np.array([0]), split.targets + 1)[0]) for split in (source.train, source.val)]


@pytest.fixture
def characters(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps(TABLE))
    return existing_tokenizer(str(tmp_path / "vocab.json"))


def test_ids_have_16_bits_unless_the_vocabulary_needs_32(tmp_path):
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"stoi": TABLE}))
    write_bare(tmp_path)
    assert text_of(tmp_path) == [TEXT[:-200], TEXT[-200:]]
    for dtype in ("<i4", "<i8"):
        write_bare(tmp_path, dtype=dtype)
        with pytest.raises(UserError, match="wider than the 16 bits.*uint16"):
            text_of(tmp_path)
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 70_000}))
    write_bare(tmp_path, [*IDS, 69_999], "<u4")
    assert text_of(tmp_path)[1].split() == list(map(str, [*IDS[-199:], 69_999]))


def test_a_vocabulary_size_alone_gives_numbers_until_a_tokenizer_is_named(tmp_path, characters, capsys):
    write_bare(tmp_path)
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(TABLE)}))
    assert (
        text_of(tmp_path)[1].split() == list(map(str, IDS[-200:])) and "no text for its ids" in capsys.readouterr().err
    )
    assert "".join(text_of(tmp_path, characters)) == TEXT
    write_bare(tmp_path, [*IDS, 999])
    with pytest.raises(UserError, match="id 999, outside the vocabulary"):
        text_of(tmp_path, characters)


def test_llm_c_shards_are_read_without_their_headers(tmp_path, characters):
    for name, ids in {"val_000000": IDS[:300], "train_000001": IDS[300:999], "train_000002": IDS[999:]}.items():
        write_with_header(tmp_path / f"fineweb_{name}.bin", ids)
    assert text_of(tmp_path, characters) == [TEXT[300:], TEXT[:300]]
    shard = tmp_path / "fineweb_train_000002.bin"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UserError, match="000002.bin is missing, empty or cut short"):
        text_of(tmp_path, characters)


def test_a_llama2c_folder_takes_the_tokenizer_beside_it(tmp_path, dataset):
    model = sentencepiece.SentencePieceProcessor(model_file=str(dataset / "tokenizer.model"))
    (folder := tmp_path / "tok330").mkdir()
    for number in range(3):
        ids = [index for text in stories(9, number) for index in model.encode(text, add_bos=True)]
        np.array(ids, "<u2").tofile(folder / f"data{number:02d}.bin")
    with pytest.raises(UserError, match="not GPT-2's.*--tokenizer"):
        text_of(folder)
    shutil.copy(dataset / "tokenizer.model", tmp_path / "tok330.model")
    assert text_of(folder) == ["".join(stories(9, 1) + stories(9, 2)), "".join(stories(9, 0))]


def test_ids_beside_another_vocabulary_are_not_taken_for_gpt2s(tmp_path, characters):
    write_bare(tmp_path)
    with pytest.raises(UserError, match=f"--tokenizer={tmp_path}/vocab.json"):
        text_of(tmp_path)


@pytest.mark.slow
def test_bare_ids_are_gpt2s_only_if_it_would_have_written_them(tmp_path, dataset):
    gpt2 = existing_tokenizer("gpt2")
    write_bare(tmp_path, [index for text in stories(40) for index in [*gpt2.encode(text), gpt2.boundary_id]])
    assert "".join(text_of(tmp_path)) == TEXT
    others = [existing_tokenizer(name).encode(TEXT) for name in (str(dataset), "HuggingFaceTB/SmolLM2-135M")]
    for ids in [IDS, list(TEXT.encode()), *others]:
        write_bare(tmp_path, ids)
        with pytest.raises(UserError, match="not GPT-2's.*--tokenizer"):
            text_of(tmp_path)


def test_train_py_takes_the_tokenizer_and_resumes_without_its_file(tmp_path, characters):
    write_bare(tmp_path)
    assert TEXT[:12] in train(tmp_path, tmp_path / "run", tokenizer=tmp_path / "vocab.json", stop_after=4).err
    (tmp_path / "vocab.json").unlink()
    run("train.py", "--resume", out_dir=tmp_path / "run")
    result = json.loads(run("evaluate.py", "--json", ckpt=tmp_path / "run").out)
    assert (result["tokens"], result["bytes"]) == (199, len(TEXT[-200:].encode()))
