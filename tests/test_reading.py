import bz2
import csv
import gzip
import io
import json
import lzma
import shutil

import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from helpers import stories

from parts import inputs, records
from parts.errors import UserError
from parts.text import Reader, Reading

DOCUMENTS = [
    *stories(5),
    'She said, "a;b|c"\tand\n\n  left \\n',
    "\u4e2d\u6587 \U0001f426 \u2028 \x0b end",
    "NA",
    "007",
]
DOCUMENTS.append("long " * 250_000 + "end")
ROWS = [{"id": f"doc-{n}", "Text": text} for n, text in enumerate(DOCUMENTS)]
PLAIN = " \n<|endoftext|>\n\n".join(DOCUMENTS) + "<|endoftext|>\n"
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:abab\nsize 3000000\n"


def table(delimiter, columns=("id", "Text")):
    writer = csv.DictWriter(text := io.StringIO(), columns, delimiter=delimiter, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def parquet():
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([*ROWS, {"Text": None}]), data := io.BytesIO(), row_group_size=3
    )
    return data.getvalue()


FILES = {
    "plain.txt": PLAIN.encode(),
    "no extension": PLAIN.encode("utf-8-sig"),
    "crlf.TXT": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "cr [1], \u00e9*.md": PLAIN.replace("\n", "\r").encode("utf-16-be"),
    "wide.txt": PLAIN.encode("utf-32"),
    "a.txt.gz": gzip.compress(PLAIN.encode()),
    "a.jsonl": ("\n" + JSONL + 'null\n{}\n{"Text": null}\n{"Text": " "}').encode("utf-8-sig"),
    "escaped.ndjson": "\r\n".join(json.dumps({"story": text.replace("\n", "\r\n")}) for text in DOCUMENTS).encode(),
    "lines.json": JSONL.encode(),
    "a.JSONL.BZ2": bz2.compress(JSONL.encode()),
    "a.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "array.json": json.dumps([None, *ROWS], indent=2).encode("utf-16"),
    "strings.json": json.dumps(DOCUMENTS).encode(),
    "wrapped.json": json.dumps({"version": "1", "data": ROWS}).encode(),
    "unnamed.json": json.dumps([{"url": "http://a/b", "n": 1, "body": text} for text in DOCUMENTS]).encode(),
    "a.csv": (table(",") + ",\r\n\r\n").encode("utf-8-sig"),
    "semicolons.csv.xz": lzma.compress(("sep=;\n" + table(";")).encode(), preset=0),
    "one column.csv": table(";", ["Text"]).encode(),
    "a.tsv": table("\t").encode("utf-16"),
    "a.parquet": parquet(),
    "wiki_00": JSONL.encode(),
    "lines.txt.gz": gzip.compress(JSONL.encode()),
    "00001": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
}


def read(path, **options):
    reader, documents = Reader(str(path), Reading(**options), "train"), []
    for chunk in reader.chunks():
        documents.append(chunk.text if chunk.first else documents.pop() + chunk.text)
    return documents, +reader.skipped


@pytest.mark.parametrize("name", FILES)
def test_the_same_documents_however_they_were_saved(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name)[0] == DOCUMENTS


def test_what_is_skipped_is_counted_and_files_are_named(tmp_path, capsys):
    for name, data in {
        "a.jsonl": FILES["a.jsonl"],
        ".hidden": b"x",
        "image.png": bytes(range(256)),
        "empty.txt": b"",
    }.items():
        (tmp_path / name).write_bytes(data)
    counts = {
        "records without text": 5,
        "blank documents": 1,
        "hidden files or folders": 1,
        "files that are not text": 1,
    }
    assert read(tmp_path) == (DOCUMENTS, counts)
    said = capsys.readouterr().err
    assert "image.png" in said and ".hidden" in said


def test_folders_and_globs_are_read_in_a_fixed_order(tmp_path):
    for name in ("b.txt", "a/z.txt", "a/b/c.md", "c.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f" {name}\n")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert read(tmp_path)[0] == [" a/b/c.md\n", " a/z.txt\n", " b.txt\n", " c.txt\n"]
    assert read(tmp_path / "*.txt")[0] == [" b.txt\n", " c.txt\n"]


@pytest.mark.parametrize(
    ("name", "data", "message", "when_skipping"),
    [
        ("a.txt", b"one\ncaf\xe9\nthree", "a.txt, line 2: undecodable.*--encoding", ["one\n\nthree"]),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": \n{"text": "c"}',
            "a.jsonl, line 2: invalid JSON.*--skip_bad",
            ["a", "c"],
        ),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2: undecodable", ["a"]),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud83d"}', "line 2: half of", ["a"]),
        ("a.jsonl", b'{"text": "a"}\n{"text": 7}', "line 2: .*int", ["a"]),
        ("a.json", b'{"notes": [{"text": "a"}, {"text": "b"}, {"text": {"c": 1}}]}', "record 3: .*dict", ["a", "b"]),
        ("a.txt", "\u4e2d\u6587".encode("gbk"), "not UTF-8. Name the file's --encoding, or", None),
        ("a.txt", LFS_POINTER, "this is a Git LFS pointer.*git lfs pull", None),
        ("a.parquet", LFS_POINTER, "this is a Git LFS pointer", None),
        ("a.jsonl.gz", LFS_POINTER, "this is a Git LFS pointer", None),
        ("a.csv", b"id,text\n1,a\n2,b,c\n3,d", "line 3: 3 fields", ["a", "d"]),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,d', "line 3: invalid CSV", ["a"]),
        ("a.csv", b"this line is no header\nnor is this one here", "not a header", None),
        ("a.json", b'[{"text": "a"},\n{"text": b}]', "line 2: invalid JSON", None),
        ("a.json", b'[{"text": "a"}', "line 1: invalid JSON", None),
        ("a.json", b"[" * 10**5, "nested too deeply", None),
        ("a.jsonl", b'{"text": "a"}\n' + b"[" * 10**5, "line 2: .*nested too deeply", ["a"]),
        ("a.txt.gz", gzip.compress(PLAIN.encode())[:-20], "cannot read .*a.txt.gz", None),
        ("a.parquet", parquet()[:-20], "cannot read .*a.parquet", None),
        ("a.dat", bytes(range(256)), "is not text", None),
    ],
    ids=range(20),
)
def test_faults_are_named_with_their_place(tmp_path, name, data, message, when_skipping):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)
    if when_skipping:
        documents, skipped = read(tmp_path / name, skip_bad=True)
        assert documents == when_skipping and skipped.total() == 1


def test_encoding_and_text_field_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"text,Answer\nwhy,caf\xe9")
    assert read(tmp_path / "a.csv", encoding="cp1252", text_field="answer")[0] == ["caf\u00e9"]
    with pytest.raises(UserError, match="no field body.*text, Answer"):
        read(tmp_path / "a.csv", text_field="body")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_record_beyond_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 100_000)
    (tmp_path / name).write_bytes(FILES[name])
    with pytest.raises(UserError, match="over the limit of 100,000"):
        read(tmp_path / name)


TALES = [" ".join(text.split()) for text in stories(30)]
WORDS = [first + second for first in ("Ama", "Belo", "Cori", "Duna", "Esti") for second in ("ra", "lin", "th", "vo")]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def each(make, texts=TALES):
    return [make(text, n) for n, text in enumerate(texts)]


def rows(template, texts=TALES):
    return "".join(template.format(text=text, n=n) + "\n" for n, text in enumerate(texts))


FRAME = pandas.DataFrame({"id": range(len(TALES)), "body": TALES})
TITLED = each(lambda text, n: {"title": f"Tale {n}", "body": text})
LAYOUTS = {
    "nested.jsonl": lines(each(lambda text, n: {"url": f"https://example.org/{n}", "article": {"words": text}})),
    "titled.jsonl": lines(TITLED),
    "mime.jsonl": lines(each(lambda text, n: {"content": "text/html", "body": text})),
    "hashes.jsonl": lines(each(lambda text, n: {"sha": f"a{n}" * 200, "tags": ["old", "tale"], "tale": text})),
    "parts.json": json.dumps(
        {
            "name": "group",
            "messages": each(
                lambda text, n: {"from": "A", "text": [text[:9], {"type": "bold", "text": text[9:]}] if n % 3 else text}
            ),
        }
    ),
    "ended.jsonl": lines(each(lambda text, n: {"text": text + "<|endoftext|>\n"})),
    "all in one.jsonl": lines([{"text": " <|endoftext|> ".join(TALES)}]),
    "strings.json": json.dumps({"name": "My own tales", "tales": TALES}),
    "deep.json": json.dumps({"status": "all is well", "result": {"count": 30, "items": TITLED}}),
    "with vectors.json": json.dumps({"data": TITLED, "vectors": [[0.12345] * 50] * 30}),
    "sections.jsonl": lines(each(lambda text, n: {"text": text, "parts": [{"role": "title", "content": "A tale"}]})),
    "by id.json": json.dumps({f"tale-{n}": text for n, text in enumerate(TALES)}),
    "columns.json": json.dumps(FRAME.to_dict("list")),
    "pandas named index.json": FRAME.set_index(FRAME["id"].map("row{}".format)).to_json(),
    **{f"pandas {how}.json": FRAME.to_json(orient=how) for how in ("columns", "index", "split", "table", "records")},
    "batches.json": json.dumps([TITLED[:12], TITLED[12:]]),
    "strings.jsonlines": lines(TALES),
    "speakers.csv": "speaker,text\n" + rows("user,{text}"),
    "entities.jsonl": lines(each(lambda text, n: {"text": text, "spans": [{"type": "model", "text": "T"}]})),
    "preferred.jsonl": lines(each(lambda text, n: {"chosen": text, "rejected": text.upper()})),
    "pretty.json": "".join(json.dumps(record, indent=1) for record in TITLED),
    "no extension": json.dumps(TITLED, indent=1),
    "title.csv": "My tales,\nid,text\n" + rows("{n},{text}"),
    "titles.csv": "Tales, as exported\n\nAuthor;Old Tom\n;\nNo.;Text\n" + rows("{n};{text}"),
    "title and own names.csv": "My tales,,\n,,\nnumber,mood,tale\n" + rows("{n},glad,{text}"),
    "title and one column.csv": "My tales\ntext\n" + rows("{text}"),
    "one column.csv": "Tale\n" + rows("{text}"),
    "index.csv": FRAME.to_csv(),
    "unnamed.csv": FRAME["body"].rename(0).to_csv(),
    "label first.tsv": "kind\ttale\n" + rows("story\t{text}"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_text_is_found_wherever_it_is(tmp_path, name):
    (tmp_path / name).write_text(LAYOUTS[name], "utf-8")
    assert read(tmp_path / name)[0] == TALES


POEMS = each(lambda text, n: {"author": "\u82b1\u5bb6", "name": f"Song {n}", "verses": text.split(". ")})
HALVES = each(lambda text, n: {"a": {"left": text}, "right": text.upper()})
SOLVED = each(lambda text, n: {"problem": f"p{n:03}", "solution": text})
SUMS = [f"{n}+{n}={2 * n}" for n in range(30)]
PROTEINS = [(word * 40).upper() for word in WORDS]
SPOKEN = ['"Hello," she said.', "Plain.", '"Come in."']
OPEN_QUOTE = ["Plain.", '"It begins', "and goes on", 'and ends."', "Plain again."]
LONG_CELLS = ["\n".join(f"One, two, and {text}" for text in TALES[n:]) for n in range(5)]
JOKES = [f"Why? Well, {text}" if n % 2 else text for n, text in enumerate(TALES)]
CODE = ["def f():\n\treturn 1", 'say("a\tb")']


@pytest.mark.parametrize(
    ("name", "data", "refusal", "options", "expected"),
    [
        ("a.json", json.dumps(POEMS), "", {}, [text.replace(". ", "\n") for text in TALES]),
        ("a.jsonl", lines(each(lambda text, n: {"text": text, "by": "a small script"}, SUMS)), "", {}, SUMS),
        (
            "a.jsonl",
            lines(each(lambda text, n: {"name": f"heat shock {n}", "seq": text}, PROTEINS)),
            "--text_field=seq",
            {"text_field": "seq"},
            PROTEINS,
        ),
        (
            "a.csv",
            "title,kind\n" + rows("{text} Wins,sport", WORDS),
            "--text_field=title",
            {"text_field": "title"},
            [f"{word} Wins" for word in WORDS],
        ),
        (
            "a.csv",
            "name,kind\n" + rows("{text},all the news of the day", WORDS),
            "--text_field=name",
            {"text_field": "name"},
            WORDS,
        ),
        ("a.csv", "id;text\n" + rows('{n};"{text}"', LONG_CELLS), "", {}, LONG_CELLS),
        ("a.csv", "joke\n" + rows("{text}", JOKES), "", {}, JOKES),
        ("a.jsonl", lines(each(lambda text, n: {"text": text, "mask": n % 2, "skip": True})), "", {}, TALES),
        ("a.jsonl", lines(each(lambda text, n: {"id": f"x{n}", "who": text}, WORDS)), "", {}, WORDS),
        ("a.jsonl", lines(SOLVED), "--text_field=solution", {"text_field": "solution"}, TALES),
        ("a.jsonl", lines(HALVES), "--text_field=a.left", {"text_field": "a.left"}, TALES),
        ("a.jsonl", lines(HALVES), "", {"text_field": "right,A.Left"}, [f"{t.upper()}\n\n{t}" for t in TALES]),
        ("a.jsonl", lines(each(lambda _, n: {"id": f"c_{n}", "set": "train", "ids": [n]})), "cannot tell", None, None),
        (
            "a.json",
            json.dumps({"old": TITLED, "new": TITLED[:20]}),
            "old.body",
            {"text_field": "old.body"},
            TALES,
        ),
        ("a.json", json.dumps({"a": {"b": TITLED}}), "", {"text_field": "a.b.body"}, TALES),
        ("a.json", json.dumps({f"link{n}": f"http://a/{n}" for n in range(12)} | TITLED[0]), "", {}, TALES[:1]),
        ("a.json", json.dumps({"data": TITLED}), "", {"text_field": "title"}, [row["title"] for row in TITLED]),
        ("a.csv", rows("{n},Song number {n},{text}"), "header is missing", {"header_line": 0}, TALES),
        ("a.csv", rows("story,{text}"), "header is missing", {"header_line": 0}, TALES),
        ("a.csv", rows("{text}", WORDS), "header is missing.*--header_line=0", {"header_line": 0}, WORDS),
        ("a.csv", "Elf\n" + rows("{text}", WORDS), "--header_line=1", {"header_line": 1}, WORDS),
        ("a.csv", "Tale\n" + rows("Well, {text}"), "header", {"header_line": 1}, [f"Well, {t}" for t in TALES]),
        ("a.csv", "sentence\n" + rows("Well, {text}"), "", {}, [f"Well, {text}" for text in TALES]),
        ("a.tsv", "id\ttext\n" + rows("{n}\t{text}", SPOKEN), "line 2: .*--quotes=false", {"quotes": False}, SPOKEN),
        (
            "a.tsv",
            "id\ttext\n" + rows("{n}\t{text}", OPEN_QUOTE),
            "line 3: .*--quotes=false",
            {"quotes": False},
            OPEN_QUOTE,
        ),
        (
            "a.tsv",
            "text\tid\n" + rows("{text}\t{n}", OPEN_QUOTE),
            "line 3: .*--quotes=false",
            {"quotes": False},
            OPEN_QUOTE,
        ),
        ("a.tsv", pandas.DataFrame({"text": CODE}).to_csv(sep="\t"), "", {}, CODE),
        ("a.txt", rows("{text}\n", WORDS), "", {"document": "line"}, WORDS),
        ("a.jsonl", lines([{"text": "\n".join(WORDS)}]), "", {"document": "line"}, WORDS),
        ("a.txt", lines(TITLED), "", {"format": "text"}, [lines(TITLED)]),
        ("a.dat", "id|text\n" + rows("{n}|{text}"), "", {"format": "csv"}, TALES),
    ],
    ids=range(31),
)
def test_what_could_be_misread_is_read_rightly_or_asked_about(tmp_path, name, data, refusal, options, expected):
    (tmp_path / name).write_text(data, "utf-8")
    for skip_bad in (False, True) if refusal else ():
        with pytest.raises(UserError, match=refusal):
            read(tmp_path / name, skip_bad=skip_bad)
    if expected:
        assert read(tmp_path / name, **options)[0] == expected


def test_text_that_was_split_into_words_is_read_only_when_named(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines(each(lambda text, n: {"id": n, "tokens": text.split()})))
    with pytest.raises(UserError, match="(?s)single words.*--text_field=tokens"):
        read(tmp_path / "a.jsonl")
    assert read(tmp_path / "a.jsonl", text_field="tokens")[0] == [text.replace(" ", "\n") for text in TALES]


@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_a_json_document_beyond_the_limit_is_refused_with_the_way_to_json_lines(tmp_path, monkeypatch, name):
    monkeypatch.setattr(inputs, "MAX_JSON_BYTES", 100_000)
    (tmp_path / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(FILES["wrapped.json"]))
    with pytest.raises(UserError, match="one JSON document of over.*JSON Lines"):
        read(tmp_path / name)


def test_a_larger_test_split_is_never_read_in_place_of_train(tmp_path):
    path, others = tmp_path / "a.json", [{"body": tale} for tale in stories(100, 7)]
    for splits in ({"train": TITLED, "test": others}, {"test": others, "train": TITLED}):
        path.write_text(json.dumps(splits))
        assert read(path)[0] == read(path, text_field="body")[0] == read(path, text_field="train.body")[0] == TALES


def folder_of(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("names", "trained_on", "validation"),
    [
        ("train.txt valid.txt test.txt", "train.txt", "valid.txt"),
        ("wiki.train.raw wiki.dev.raw wiki.test.raw more.txt", "more.txt wiki.train.raw", "wiki.dev.raw"),
        ("en/Train/a.md en/val/a.md en/test/a.md", "en/Train/a.md", "en/val/a.md"),
        ("data.txt test-00001.txt the_test_pilot.txt README.md LICENSE", "data.txt the_test_pilot.txt", ""),
        ("test/a.txt test/b.txt", "test/a.txt test/b.txt", ""),
        ("README.md", "README.md", ""),
        ("README.md package.json setup.py test/a.py train.py", "setup.py test/a.py train.py", ""),
        ("blood_test.md dev_setup.md puppy_training.md", "blood_test.md dev_setup.md puppy_training.md", ""),
        ("copying_you.txt license-to-dream.txt LICENSE.md", "copying_you.txt license-to-dream.txt", ""),
        (
            "c4-train.00-of-10.txt c4-valid.00-of-02.txt my_test.txt",
            "c4-train.00-of-10.txt my_test.txt",
            "c4-valid.00-of-02.txt",
        ),
        ("a_train/x.txt a_dev/y.txt test-00000-of-00001.txt", "a_train/x.txt", "a_dev/y.txt"),
    ],
)
def test_each_file_of_a_folder_is_placed_or_named(tmp_path, capsys, names, trained_on, validation):
    folder = folder_of(tmp_path, {name: name for name in names.split()})
    assert read(folder)[0] == trained_on.split()
    said, found = capsys.readouterr().err, Reader(str(folder), Reading()).files
    assert [file.path for file in found if file.split == "val"] == [folder / name for name in validation.split()]
    assert all(f"skipping {folder / name}" in said for name in set(names.split()) - {validation, *trained_on.split()})


def test_records_are_never_read_as_text_unless_that_is_asked_for(tmp_path):
    texts = dict.fromkeys(("a.py", "b.py", "c.py", "d.py", "e.py", "pyproject.toml"), "print(1)")
    folder = folder_of(tmp_path, texts | {"train.jsonl": lines(TITLED), "test.jsonl": lines(TITLED[:2])})
    assert read(folder)[0] == TALES
    (folder / "a.py").write_text("print(1)\n" * 9999)
    with pytest.raises(UserError, match="source code.*records.*--format=text"):
        read(folder)
    assert lines(TITLED) in read(folder, format="text")[0]


def test_archives_and_documents_are_called_what_they_are_whatever_the_flags(tmp_path):
    folder = folder_of(tmp_path / "in", {"a.txt": "Some text."})
    kinds = {shutil.make_archive(tmp_path / "a", kind, folder): "an archive" for kind in ("zip", "tar", "gztar")}
    kinds[shutil.copy(tmp_path / "a.zip", tmp_path / "a.xlsx")] = "a spreadsheet"
    kinds[folder_of(tmp_path, {"a.txt": "%PDF-1.4\n1 0 obj"}) / "a.txt"] = "a PDF"
    for path, kind in kinds.items():
        for options in ({}, {"skip_bad": True, "encoding": "latin-1", "format": "text"}, {"format": "csv"}):
            with pytest.raises(UserError, match=f"this is {kind}"):
                read(path, **options)


def test_arrow_files_and_saved_datasets(tmp_path, capsys):
    import datasets

    train, test = (datasets.Dataset.from_dict({"body": texts}) for texts in (TALES, stories(5, 1)))
    train.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"body": "a cached result"})
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    pyarrow.feather.write_feather(FRAME, tmp_path / "a.feather", chunksize=7)
    for name in ("one", "both", "a.feather"):
        assert read(tmp_path / name)[0] == TALES
    assert f"skipping {tmp_path / 'both' / 'test'}" in capsys.readouterr().err


def test_long_whitespace_is_kept_within_a_document_and_dropped_beside_a_separator(tmp_path):
    gap = " \n" * 1_200_000
    (tmp_path / "a.txt").write_text(f"{gap}a{gap}b{gap}<|endoftext|>{gap}<|endoftext|>c{gap}")
    assert read(tmp_path / "a.txt") == ([f"{gap}a{gap}b", f"c{gap}"], {"blank documents": 1})
