import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from helpers import stories

from parts.errors import UserError
from parts.text import records
from parts.text.reading import Reader, Reading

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
    "a.parquet.gz": gzip.compress(parquet()),
}


def read(path, **options):
    reader, documents = Reader(str(path), Reading(**options)), []
    for chunk in reader.chunks():
        documents.append(chunk.text if chunk.first else documents.pop() + chunk.text)
    return documents, +reader.skipped


@pytest.mark.parametrize("name", FILES)
def test_the_same_documents_however_they_were_saved(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name)[0] == DOCUMENTS


def test_what_is_skipped_is_counted(tmp_path):
    for name, data in {
        "a.jsonl": FILES["a.jsonl"],
        ".hidden": b"x",
        "image.png": bytes(range(256)),
        "empty.txt": b"",
    }.items():
        (tmp_path / name).write_bytes(data)
    counts = {"records without text": 4, "blank documents": 2, "hidden files or folders": 1, "binary files": 1}
    assert read(tmp_path) == (DOCUMENTS, counts)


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
        ("a.jsonl", b'{"text": "a"}\n{"text": ["b"]}', "line 2: .*list", ["a"]),
        ("a.csv", b"id,text\n1,a\n2,b,c\n3,d", "line 3: 3 fields", ["a", "d"]),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,d', "line 3: invalid CSV", ["a"]),
        ("a.csv", b"this line is no header\nnor is this one here", "not a header", None),
        ("a.json", b'[{"text": "a"},\n{"text": b}]', "line 2: invalid JSON", None),
        ("a.json", b'[{"text": "a"}', "never ends", None),
        ("a.json", b'[{"q": "why so", "a": "just so"}]', "--text_field.*q, a", None),
        ("a.txt.gz", gzip.compress(PLAIN.encode())[:-20], "cannot read .*a.txt.gz", None),
        ("a.parquet", parquet()[:-20], "cannot read .*a.parquet", None),
        ("a.pdf", bytes(range(256)), "is not text", None),
    ],
    ids=range(14),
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


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv"])
def test_a_record_beyond_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_RECORD_CHARS", 100_000)
    (tmp_path / name).write_bytes(FILES[name])
    with pytest.raises(UserError, match="over the limit of 100,000"):
        read(tmp_path / name)
