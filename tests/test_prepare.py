import json
import os
import pickle
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from helpers import (
    ROOT,
    Process,
    flags,
    fork_with,
    metrics,
    run,
    saved,
    snapshot,
    start_training,
    stories,
    train,
    wait_until,
    write_jsonl,
    write_text,
)

import prepare
from parts import holdout
from parts.datasets import FORMAT, open_dataset
from parts.errors import UserError


def meta_of(folder):
    return json.loads((folder / "meta.json").read_text())


def shards_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.bin")}


def documents_of(folder, split):
    """Decoded by sentencepiece itself."""
    ids = np.concatenate([np.fromfile(path, "<u2") for path in sorted(folder.glob(f"{split}_*.bin"))])
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    assert ids[0] == 1 and len(ids) == meta_of(folder)["splits"][split]["tokens"]
    return [model.decode(part[1:].tolist()) for part in np.split(ids, np.flatnonzero(ids == 1)[1:])]


def test_the_shards_hold_every_document_once(dataset):
    splits = {split: documents_of(dataset, split) for split in ("train", "val")}
    assert sorted(splits["train"] + splits["val"]) == sorted(stories(400)) and 20 < len(splits["val"]) < 60
    for split, documents in splits.items():
        counts = meta_of(dataset)["splits"][split]
        assert (counts["documents"], counts["bytes"]) == (len(documents), len("".join(documents).encode()))


def test_formats_and_workers_give_identical_shards(dataset, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"content": text} for text in [*stories(400), None]])
    summary = run(
        "prepare.py",
        input=source,
        out_dir=tmp_path / "d",
        vocab_size=330,
        val_fraction=0.1,
        shard_tokens=5000,
        workers=2,
    ).out
    assert shards_of(tmp_path / "d") == shards_of(dataset)
    assert all(words in summary for words in ("bytes a token", "in each", "used", "without text: 1"))


def test_validation_shares_nothing_with_training_or_the_tokenizer(tmp_path):
    val = [f"{'zzzq ' * 99}{n}" for n in range(5)]
    texts = {
        "input": write_text(tmp_path / "a.txt", stories(50) + val),
        "val_input": write_text(tmp_path / "v.txt", val),
    }
    assert "characters in all: 5" in run("prepare.py", **texts, out_dir=tmp_path / "d").out
    assert documents_of(tmp_path / "d", "train") == stories(50) and documents_of(tmp_path / "d", "val") == val
    assert b"zz" not in (tmp_path / "d" / "tokenizer.model").read_bytes()
    run("prepare.py", input=write_text(tmp_path / "twice.txt", stories(30) * 2), out_dir=tmp_path / "e")
    assert not set(documents_of(tmp_path / "e", "train")) & set(documents_of(tmp_path / "e", "val"))


def test_one_long_document_gives_up_its_tail(tmp_path):
    text = " ".join(stories(5000))
    process = run(
        "prepare.py",
        input=write_text(tmp_path / "a.txt", [text]),
        out_dir=tmp_path / "d",
        val_fraction=0.1,
        vocab_size=9999,
    )
    (head,), (tail,) = (documents_of(tmp_path / "d", split) for split in ("train", "val"))
    assert head + tail == text and len(tail) == pytest.approx(len(text) / 10, abs=1) and "shrinks" in process.err


@pytest.fixture
def prepared(tmp_path, monkeypatch, capsys):
    """Runs prepare.py in this process. Gives each split's documents, and what was printed."""

    def prepared(*arguments, **settings):
        monkeypatch.setattr(
            sys, "argv", ["prepare.py", *map(str, arguments), *flags(settings), f"--out_dir={tmp_path}/d"]
        )
        prepare.main()
        return *(documents_of(tmp_path / "d", split) for split in ("train", "val")), capsys.readouterr().out

    return prepared


@pytest.mark.parametrize("lengths", [[400] + [1] * 24, [100] * 30, [1] * 300, [300, 200] + [1] * 500, [9] * 200])
@pytest.mark.parametrize("listed", [20_000, 250])
def test_validation_is_about_its_fraction_of_long_and_short_documents(prepared, tmp_path, monkeypatch, lengths, listed):
    monkeypatch.setattr(holdout, "_LISTED", listed)
    documents = [" ".join(stories(length, seed)) for seed, length in enumerate(lengths)]
    train, val, _ = prepared(input=write_text(tmp_path / "a.txt", documents), val_fraction=0.05, vocab_size=300)
    assert len("".join(train + val)) == len("".join(documents)) and not set(train) & set(val)
    assert len("".join(val)) / len("".join(documents)) == pytest.approx(0.05, rel=0.35)
    assert lengths[0] < 300 or any(documents[0].endswith(text) for text in val)


@pytest.mark.parametrize("most", [2**21, 40])
def test_copied_passages_are_left_out_of_training_wherever_they_begin(prepared, tmp_path, monkeypatch, most):
    monkeypatch.setattr(holdout, "_MOST_PASSAGES", most)
    text = " ".join(stories(3000))
    copied = [text[1001:4000], text[260_003:265_000], text[-20_001:]]  # the second lies across two chunks
    texts = {"input": write_text(tmp_path / "a.txt", [text]), "val_input": write_text(tmp_path / "v.txt", copied)}
    train, _, summary = prepared(**texts, vocab_size=300)
    trained_on = " ".join(train)
    assert not any(end in trained_on for passage in copied for end in re.findall(r"The end \S+ ", passage))
    assert 0 <= len(text) - len("".join(copied + train)) < 2000 and "copies of validation text" in summary


def test_a_folders_splits_and_a_fields_splits_are_kept_apart(prepared, tmp_path):
    splits = {"train": stories(30), "dev": stories(5, 1), "test": stories(5, 2)}
    for name, texts in splits.items():
        write_jsonl(tmp_path / "files" / f"{name}.jsonl", [{"text": text} for text in texts])
    write_jsonl(tmp_path / "all.jsonl", [{"text": text, "split": name} for name in splits for text in splits[name]])
    for source in ("files", "all.jsonl"):
        assert prepared("--overwrite", input=tmp_path / source)[:2] == (splits["train"], splits["dev"])


def chat(*said):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]}


def test_a_copy_of_a_conversation_has_the_same_whole_prompt(prepared, tmp_path):
    chats = write_jsonl(tmp_path / "a.jsonl", [chat("Hi", "Hello", f"Tale {n}?", "None.") for n in range(100)])
    given = write_jsonl(tmp_path / "v.jsonl", [chat("Hi", "Hello", "Tale 7?", "Another reply.")])
    train, _, _ = prepared(input=chats, val_input=given)
    assert len(train) == 99 and "Tale 7?" not in "".join(train)
    assert len(prepared("--overwrite", input=chats, val_fraction=0.1)[1]) == pytest.approx(10, abs=1)
    trees = [chat(f"Tree {n}?", "Yes.", f"Branch {branch}?", "No.") for n in range(50) for branch in range(3)]
    train, val, _ = prepared("--overwrite", input=write_jsonl(chats, trees), val_fraction=0.1)
    assert not set(re.findall(r"Tree \d+", "".join(train))) & set(re.findall(r"Tree \d+", "".join(val)))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_reply_that_is_marked_as_bad_is_stored_and_not_listed(prepared, tmp_path, workers):
    chats = [chat(f"Why {n}?", "Wrong.", "Again.", "Right, then.") for n in range(20)]
    for each in chats:
        each["messages"][1]["loss"] = False
    train, _, _ = prepared(input=write_jsonl(tmp_path / "a.jsonl", chats), workers=workers)
    replies = np.fromfile(tmp_path / "d" / "train_00000.replies", "<i8").reshape(-1, 4)
    assert "Wrong." in train[0] and replies[:, 3].tolist() == [len("Right, then.")] * len(train)


def test_without_a_size_the_vocabulary_and_the_validation_text_follow_from_the_text(prepared, tmp_path):
    source, sizes = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py").read_text("utf-8"), []
    for length in (4000, 200_000):
        _, val, _ = prepared("--overwrite", input=write_text(tmp_path / "a.txt", [source[:length]]))
        sizes.append(meta_of(tmp_path / "d")["vocab_size"])
        assert len("".join(val)) == pytest.approx(max(400, length / 100), rel=0.05)
    assert sizes[0] <= 320 and 512 <= sizes[1] <= 1024
    letters = random.Random(0).choices([chr(0x4E00 + n) for n in range(600)], k=12_000)  # each is rare, and needs an id
    prepared("--overwrite", input=write_text(tmp_path / "b.txt", ["".join(letters)]))
    assert meta_of(tmp_path / "d")["vocab_size"] == 1088
    prepared("--overwrite", input=tmp_path / "a.txt", vocab_size=2000)
    assert meta_of(tmp_path / "d")["vocab_size"] == 2000


def test_a_dataset_knows_when_its_read_function_has_changed(prepared, tmp_path):
    source, config = write_jsonl(tmp_path / "a.jsonl", [{"x": text} for text in stories(30)]), tmp_path / "mine.py"
    code = (
        "_END = '!'\ndef tidy(text):\n    return text.upper() + _END\ndef read(record):\n    return tidy(record['x'])\n"
    )
    config.write_text(code)
    train, val, _ = prepared(config, input=source)
    assert sorted(train + val) == sorted(text.upper() + "!" for text in stories(30))
    config.write_text(f"# a comment\nworkers = 1\n{code}")
    assert "up to date" in prepared(config, input=source)[2]
    for old, new in (("'!'", "'?'"), ("upper", "lower"), ("record['x']", "record['x'][1:]")):
        config.write_text(code.replace(old, new))
        with pytest.raises(UserError, match="other text or settings"):
            prepared(config, input=source)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("a.txt", "--text_field=text"),
        ("a.txt", "--prompt_field=messages"),
        ("a.jsonl", "--header_line=0"),
        ("a.jsonl", "--quotes=false"),
        ("a.jsonl", "--special_tokens"),
    ],
)
def test_a_reading_flag_that_nothing_uses_stops_the_command(prepared, tmp_path, name, flag):
    write_text(tmp_path / "a.txt", stories(20))
    write_jsonl(tmp_path / "a.jsonl", [chat(f"Tale {n}?", "None.") for n in range(20)])
    with pytest.raises(UserError, match=f"{flag.partition('=')[0]} (has no effect|are only for)"):
        prepared(flag, input=tmp_path / name)


def test_a_reading_flag_need_not_apply_to_both_inputs(prepared, tmp_path):
    given = write_jsonl(tmp_path / "v.jsonl", [{"a": text, "b": text.upper()} for text in stories(3, 1)])
    splits = prepared(input=write_text(tmp_path / "a.txt", stories(20)), val_input=given, text_field="a")
    assert splits[:2] == (stories(20), stories(3, 1))


def test_documents_that_a_tokenizer_cannot_keep_apart_are_pointed_out(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1}))
    source = write_text(tmp_path / "a.txt", ["ab" * n for n in range(1, 30)])
    assert (
        "run together" in run("prepare.py", input=source, tokenizer=tmp_path / "vocab.json", out_dir=tmp_path / "d").err
    )


def test_max_tokens_caps_the_training_split(corpus, tmp_path):
    run("prepare.py", input=corpus, out_dir=tmp_path, max_tokens=3000)
    counts = meta_of(tmp_path)["splits"]["train"]
    assert 2999 <= counts["tokens"] <= 3000 and counts["bytes"] == len(
        "".join(documents_of(tmp_path, "train")).encode()
    )


def test_a_dataset_is_replaced_only_on_request_and_only_by_a_whole_one(corpus, tmp_path):
    out_dir = tmp_path / "d"
    run("prepare.py", input=corpus, out_dir=out_dir, shard_tokens=2000)
    before = snapshot(out_dir)
    assert "up to date" in run("prepare.py", input=corpus, out_dir=out_dir, shard_tokens=2000).out
    Process("prepare.py", input=corpus, out_dir=out_dir, vocab_size=300).is_refused("--overwrite")
    (tmp_path / "bad.txt").write_bytes(corpus.read_bytes() + b"\xff")
    Process("prepare.py", "--overwrite", input=tmp_path / "bad.txt", out_dir=out_dir).is_refused("undecodable")
    assert snapshot(out_dir) == before
    run("prepare.py", "--overwrite", input=corpus, out_dir=out_dir, tokenizer="char")
    assert sorted(os.listdir(out_dir)) == [".lock", "characters.json", "meta.json", "train_00000.bin", "val_00000.bin"]


def test_a_killed_prepare_goes_on_from_its_last_shard(dataset, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": t, "kind": len(t) % 3} for t in stories(6000)])
    settings = {
        "input": source,
        "tokenizer": dataset / "tokenizer.model",
        "domain_field": "kind",
        "shard_tokens": 3000,
    }
    run("prepare.py", **settings, out_dir=tmp_path / "whole")
    for shard in ("train_00005.bin", "train_00020.bin"):
        process = Process("prepare.py", **settings, out_dir=tmp_path / "parts")
        wait_until((tmp_path / "parts" / ".partial" / shard).exists)
        process.send(signal.SIGKILL).wait()
        assert not (tmp_path / "parts" / "meta.json").exists()
    Process("prepare.py", **settings, out_dir=tmp_path / "parts", val_fraction=0.5).is_refused("unfinished")
    assert "continuing" in run("prepare.py", **settings, out_dir=tmp_path / "parts").err
    assert shards_of(tmp_path / "parts") == shards_of(tmp_path / "whole")
    assert meta_of(tmp_path / "parts") == meta_of(tmp_path / "whole")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"input": "mistyped.txt"}, "no file or folder mistyped.txt"),
        ({"vocab_size": 100}, "vocab_size must be"),
        ({"vocab_size": 65537}, "65536"),
        ({"tokenizer": "missing.model"}, "no tokenizer"),
        ({"tokenizer": __file__}, "cannot be read"),
        ({"encoding": "klingon"}, "unknown encoding"),
        ({"domain_field": "kind"}, "plain text"),
    ],
)
def test_mistakes_leave_no_dataset(corpus, tmp_path, settings, words):
    Process("prepare.py", **{"input": corpus, "out_dir": tmp_path} | settings).is_refused(words)
    assert not (tmp_path / "meta.json").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")
def test_memory_is_flat_on_one_enormous_line(tmp_path):
    block = " ".join(stories(6000)).replace("\n", " ").encode()
    with open(tmp_path / "line.txt", "wb") as file:
        file.writelines([block] * 400)
    code = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
    code += "print(resource.getrusage(-1).ru_maxrss)"
    command = [
        sys.executable,
        ROOT / "prepare.py",
        f"--input={tmp_path}/line.txt",
        f"--out_dir={tmp_path}/d",
        "--workers=2",
    ]
    kilobytes = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, check=True).stdout.split()[
        -1
    ]
    assert int(kilobytes) < 200_000 < len(block) * 400 / 1000


def test_a_nanogpt_folder_trains_and_samples(tmp_path):
    text = "".join(stories(100))
    stoi = {character: index for index, character in enumerate(sorted(set(text), reverse=True))}
    for name, part in (("train.bin", text[:-500]), ("val.bin", text[-500:])):
        np.array([stoi[character] for character in part], np.uint16).tofile(tmp_path / name)
    (tmp_path / "meta.pkl").write_bytes(
        pickle.dumps({"vocab_size": len(stoi), "stoi": stoi, "itos": dict(enumerate(stoi))})
    )
    train(tmp_path, tmp_path / "run", max_iters=150, eval_interval=0)
    assert run("sample.py", ckpt=tmp_path / "run", start="My sis", temperature=0, max_new_tokens=3).out == "My sister\n"

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(Trap()))
    start_training(tmp_path, tmp_path / "other").is_refused("meta.pkl", "only plain data")
    assert not (tmp_path / "sprung").exists()


def test_ids_above_65535_are_stored_in_32_bits_trained_on_and_scored(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    names = ["<s>", *(f"unused{n}" for n in range(66_000)), *sorted(bytewise.alphabet())]
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE({name: index for index, name in enumerate(names)}, []))
    theirs.pre_tokenizer, theirs.decoder = bytewise(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    theirs.add_special_tokens(["<s>"])
    theirs.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"bos_token_id": 0}')
    texts = {
        "input": write_text(tmp_path / "a.txt", stories(60)),
        "val_input": write_text(tmp_path / "v.txt", stories(1, 1)),
    }
    run("prepare.py", **texts, out_dir=tmp_path / "d", tokenizer=tmp_path / "tokenizer.json")
    assert (meta_of(tmp_path / "d")["format"], meta_of(tmp_path / "d")["dtype"]) == (FORMAT, "uint32")
    ids = np.fromfile(tmp_path / "d" / "train_00000.bin", "<u4").tolist()
    assert ids == [index for text in stories(60) for index in [0, *theirs.encode(text).ids]]
    together = open_dataset(str(tmp_path / "d"))[0].encode_documents(stories(60))
    assert [index for each in together for index in [0, *each.tolist()]] == ids
    train(tmp_path / "d", tmp_path / "run", max_iters=1, n_embd=8, eval_iters=1)
    stored = json.loads(run("evaluate.py", "--json", ckpt=tmp_path / "run").out)
    afresh = json.loads(run("evaluate.py", "--json", ckpt=tmp_path / "run", input=tmp_path / "v.txt").out)
    assert stored["loss"] == afresh["loss"] and stored["tokens"] == len(stories(1, 1)[0].encode()) + 1


def test_up_to_date_means_that_the_shards_were_checked(corpus, tmp_path):
    settings = {"input": corpus, "out_dir": tmp_path, "vocab_size": 330}
    run("prepare.py", **settings)
    assert (meta_of(tmp_path)["format"], meta_of(tmp_path)["dtype"]) == (FORMAT, "uint16")
    with open(tmp_path / "train_00000.bin", "r+b") as shard:
        shard.seek(1000)
        shard.write(bytes(400))
    Process("prepare.py", **settings).is_refused("train_00000.bin", "damaged", "--overwrite")
    start_training(tmp_path, tmp_path / "run").is_refused("train_00000.bin", "damaged")
    (tmp_path / "meta.json").write_text(json.dumps(meta_of(tmp_path)).replace("crc32", "none"))
    Process("prepare.py", **settings).is_refused("damaged", "--overwrite")


def test_a_running_job_stops_when_its_dataset_is_replaced(dataset, tmp_path):
    folder = shutil.copytree(dataset, tmp_path / "d")
    job = start_training(folder, tmp_path / "run", max_iters=10**6, eval_interval=0, compile=False)
    wait_until(lambda: metrics(tmp_path / "run"))
    other = write_text(tmp_path / "other.txt", stories(400, 5))
    run("prepare.py", "--overwrite", input=other, out_dir=folder, tokenizer=dataset, shard_tokens=5000)
    job.is_refused(".bin", "Restore the dataset")
    assert saved(tmp_path / "run")["step"] == metrics(tmp_path / "run")[-1]["step"]


def test_what_was_read_is_shown_and_recorded_without_escape_sequences(tmp_path):
    records = [{"url": f"http://a/{n}", "page": {"body": f"\x1b[2J{text}"}} for n, text in enumerate(stories(40))]
    out_dir = tmp_path / "my data"
    process = run(
        "prepare.py",
        input=write_jsonl(tmp_path / "wiki_00", records),
        out_dir=out_dir,
        tokenizer="char",
        vocab_size=300,
    )
    assert "as jsonl: documents from page.body" in process.err and stories(1)[0][:15] in process.err
    assert "\x1b" not in process.err + process.out and "--vocab_size has no effect" in process.err
    assert f"--dataset={out_dir}" in shlex.split(process.out.splitlines()[-1])
    (layout,) = meta_of(out_dir)["read"]["input"]
    assert (layout["format"], layout["field"], layout["start"]) == ("jsonl", "page.body", records[0]["page"]["body"])


def test_special_tokens_are_text_unless_asked_for(dataset, tmp_path):
    source = write_text(tmp_path / "a.txt", [f"{text}</s>" for text in stories(40)])
    for asked in (False, True):
        run("prepare.py", "--overwrite", input=source, out_dir=tmp_path / "d", tokenizer=dataset, special_tokens=asked)
        ids = np.frombuffer(b"".join(shards_of(tmp_path / "d").values()), "<u2")
        assert (ids == 2).sum() == 40 * asked


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_a_killed_worker_gives_a_message(dataset, tmp_path):
    source = write_text(tmp_path / "a.txt", stories(2000) * 15)
    process = Process("prepare.py", input=source, out_dir=tmp_path / "d", tokenizer=dataset, workers=2)

    def workers():
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_child = f"PPid:\t{process.process.pid}\n" in (folder / "status").read_text()
                if is_child and b"spawn_main" in (folder / "cmdline").read_bytes():
                    found.append(int(folder.name))
        return found

    wait_until(lambda: len(workers()) == 2)
    os.kill(workers()[0], signal.SIGKILL)
    process.is_refused("worker was killed", "--workers")


def prose(words, seed=0):
    """Text in which no long passage repeats."""
    rng = random.Random(seed)
    return " ".join(rng.choice(["wren", "fox", "hat", "bread", "found", "lost", "red", "green"]) for _ in range(words))


def test_by_default_a_long_text_gives_pieces_from_across_it_and_not_its_end(prepared, tmp_path):
    book = prose(40_000) + " PLEASE DONATE." * 200
    train, val, _ = prepared(input=write_text(tmp_path / "a.txt", [book]))
    places = [book.index(piece) / len(book) for piece in val]
    assert len(val) >= 4 and min(places) < 0.2 and max(places) > 0.8 and "DONATE" not in "".join(val)
    assert "".join(part for pair in zip(train, [*val, ""], strict=True) for part in pair) == book


@pytest.mark.parametrize("settings", [{}, {"val_fraction": 0.1}], ids=str)
@pytest.mark.parametrize("kind", ["pasted twice", "the same ending"])
def test_copies_of_held_out_text_are_left_out_of_training(prepared, tmp_path, kind, settings):
    documents = [prose(500, 1) + prose(4000) * 2]
    if kind == "the same ending":
        documents = [prose(400 * n, n) + prose(2000, 9) for n in range(1, 5)]
    train, val, summary = prepared(input=write_text(tmp_path / "a.txt", documents), **settings)
    trained_on = "|".join(train)
    assert not any(piece[start : start + 300] in trained_on for piece in val for start in range(len(piece) - 299))
    assert max(map(len, val)) >= 300 and "copies of validation text" in summary


@pytest.mark.parametrize("kind", ["conversations", "a long text"])
def test_with_a_val_fraction_of_0_everything_is_trained_on(prepared, tmp_path, kind):
    if kind == "conversations":
        source = write_jsonl(tmp_path / "a.jsonl", [chat(f"Tale {n}?", "None.") for n in range(40)])
    else:
        source = write_text(tmp_path / "a.txt", [prose(60_000)])
    trained_on, val, summary = prepared(input=source, val_fraction=0)
    if kind == "conversations":
        assert len(trained_on) == 40 and val == trained_on
    else:
        assert trained_on == [prose(60_000)] and val and all(piece in trained_on[0] for piece in val)
    assert (
        "measures recall" in summary and "measures recall" in train(tmp_path / "d", tmp_path / "run", max_iters=1).err
    )


def test_read_sees_each_record_once(prepared, tmp_path):
    records = [{"x": text, "split": "val" if n % 9 == 0 else "train"} for n, text in enumerate(stories(90))]
    code = "import functools\n_seen = set()\ndef first_time(key, record):\n"
    code += "    assert record[key] not in _seen\n    _seen.add(record[key])\n    return record[key]\n"
    (tmp_path / "mine.py").write_text(code + "read = functools.partial(first_time, 'x')\n")
    for source in (records, [{"x": record["x"]} for record in records]):
        train, val, _ = prepared("--overwrite", tmp_path / "mine.py", input=write_jsonl(tmp_path / "a.jsonl", source))
        assert sorted(train + val) == sorted(stories(90))


@pytest.mark.parametrize("change", ["a renamed file", "a list that read uses", "the tokenizer's code", "a misreading"])
def test_a_stale_dataset_is_never_called_up_to_date_and_stays_whole(tmp_path, change):
    (tmp_path / "in").mkdir()
    for seed, name in enumerate(("a.txt", "z.txt")):
        write_text(tmp_path / "in" / name, stories(40, seed))
    (tmp_path / "blocked").write_text("nothing")
    (tmp_path / "mine.py").write_text(
        f"def read(record):\n    return record['text'].replace(open({str(tmp_path / 'blocked')!r}).read(), '')\n"
    )
    configs = [tmp_path / "mine.py"] if "read uses" in change else []
    command = {"input": tmp_path / "in", "out_dir": tmp_path / "d"}
    edits = {"a misreading": ("parts/documents.py", "piece.rstrip()\n", "piece.rstrip().lower()\n")}
    edits["the tokenizer's code"] = ("parts/vocabulary.py", 'model_type="bpe"', 'model_type="unigram"')
    file, old, new = edits.get(change, ("model.py", "import math\n", "import math\n"))
    run("prepare.py", *configs, root=fork_with(tmp_path, [(old, new)], file), **command)
    before = snapshot(tmp_path / "d") | {".lock": None}

    (tmp_path / "blocked").write_text("wren")
    if change == "a renamed file":
        (tmp_path / "in" / "z.txt").rename(tmp_path / "in" / "test.txt")
    Process("prepare.py", *configs, **command).is_refused("already holds a dataset", "--overwrite")
    assert snapshot(tmp_path / "d") | {".lock": None} == before and len(list((tmp_path / "d").glob(".*"))) <= 1


def test_a_dataset_is_prepared_again_only_when_it_may_be_stale(corpus, tmp_path):
    fork = fork_with(tmp_path, [("import re\n", "import re  # edited\n")], "parts/documents.py")
    run("prepare.py", root=fork, input=corpus, out_dir=tmp_path / "d")
    shards = {name: file for name, file in snapshot(tmp_path / "d").items() if name.endswith(".bin")}
    for prepares_again in (True, False):
        process = run("prepare.py", input=corpus, out_dir=tmp_path / "d")
        assert "is up to date" in process.out and ("training a bpe" in process.err) == prepares_again
    assert shards.items() <= snapshot(tmp_path / "d").items()


def test_the_default_vocabulary_has_room_for_the_texts_own_characters(prepared, tmp_path):
    letters = [chr(0x4E00 + n) for n in range(3000)]
    text = "".join(random.Random(0).choices(letters, [1 / (n + 5) for n in range(3000)], k=60_000))
    prepared(input=write_text(tmp_path / "a.txt", [text]))
    ids = np.fromfile(tmp_path / "d" / "train_00000.bin", "<u2")
    assert ((ids >= 3) & (ids < 259)).mean() < 0.01


def test_after_a_runs_tokenizer_the_next_command_fine_tunes_that_run(trained, corpus, tmp_path):
    printed = run("prepare.py", input=corpus, tokenizer=trained, out_dir=tmp_path / "d").out.splitlines()[-1]
    run(*shlex.split(printed.partition("python ")[2]), max_iters=1, cwd=tmp_path)
    assert saved(tmp_path / "out" / "d")["settings"]["init_from"] == str(trained)


def test_one_file_in_another_encoding_is_to_be_converted(prepared, tmp_path):
    (tmp_path / "in").mkdir()
    for name, encoding in (("a.txt", "utf-8"), ("b.txt", "cp1252")):
        (tmp_path / "in" / name).write_text("plain " * 1000 + "".join(stories(20)), encoding)
    with pytest.raises(UserError, match="b.txt.*Convert this file"):
        prepared(input=tmp_path / "in")
    with pytest.raises(UserError, match="a.txt is UTF-8.*garble"):
        prepared(input=tmp_path / "in", encoding="cp1252")
    (tmp_path / "in" / "a.txt").write_text(prose(500))
    assert "caf\u00e9" in "".join(prepared(input=tmp_path / "in", encoding="cp1252")[0])


def test_a_config_files_helper_is_told_to_take_an_underscore(tmp_path):
    (tmp_path / "mine.py").write_text("seen = set()")
    Process("prepare.py", tmp_path / "mine.py").is_refused("_seen")
