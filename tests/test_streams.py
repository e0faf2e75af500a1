"""hf: sources, through the real `datasets` library, on local files and a loopback server."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import Process, assert_same_run, column, metrics, run, stories, train, write_jsonl

from parts.data import streams
from parts.data.datasets import open_dataset
from parts.processes import World
from parts.text import hub
from train import Settings


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """One of three Parquet files with a validation split, and one of a single JSON Lines file."""
    folder = tmp_path_factory.mktemp("sources")
    (folder / "web").mkdir()
    for seed, name in enumerate(["train-0", "train-1", "train-2", "validation"]):
        pyarrow.parquet.write_table(
            pyarrow.table({"text": stories(40, seed)}), folder / "web" / f"{name}.parquet", row_group_size=9
        )
    write_jsonl(folder / "maths" / "train.jsonl", [{"content": text.upper()} for text in stories(30, 7)])
    return {"web": f"hf:{folder / 'web'}", "maths": f"hf:{folder / 'maths'}"}


def test_prepare_from_a_hub_dataset_equals_prepare_from_its_files(sources, tmp_path):
    folder = sources["web"].removeprefix("hf:")
    run("prepare.py", input=sources["web"], val_split="validation", out_dir=tmp_path / "hub", max_tokens=2500)
    run(
        "prepare.py", input=f"{folder}/train-*", val_input=f"{folder}/val*", out_dir=tmp_path / "files", max_tokens=2500
    )
    for name in ("train_00000.bin", "val_00000.bin"):
        assert (tmp_path / "hub" / name).read_bytes() == (tmp_path / "files" / name).read_bytes()
    Process("prepare.py", input=sources["web"], split="tset", out_dir=tmp_path / "no").is_refused("tset", "validation")


@pytest.fixture
def fake_hub(tmp_path):
    """The Hub's API on loopback, with one dataset, owner/tales. `fault(path)` may spoil any answer."""
    pyarrow.parquet.write_table(pyarrow.table({"text": stories(3000)}), tmp_path / "a.parquet", row_group_size=500)
    files = {"train.parquet": (tmp_path / "a.parquet").read_bytes()}
    listing = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files.items()]

    class Handler(BaseHTTPRequestHandler):
        fault = staticmethod(lambda path: None)

        def answer(self):
            path, asked = self.path.partition("?")[0], self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, name = 200, b"", path.rpartition("/")[2]
            if "/owner/tales" not in path:
                status = 404
            elif "/resolve/" in path:
                status, body = (200, files[name]) if name in files else (404, b"")
            elif "/tree/" in path or "/paths-info/" in path:
                body = json.dumps([e for e in listing if not asked or e["path"].encode() in asked]).encode()
            else:
                body = json.dumps({"id": "owner/tales", "sha": "1" * 40, "siblings": []}).encode()
            if span := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2] or len(body)) + 1]
            fault = self.fault(path)
            self.send_response(fault if fault in (500, 503) else status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", "1" * 40)
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound" if "/owner/tales" in path else "RepoNotFound")
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *arguments):
            pass

    (tmp_path / "impatient.py").write_text("import time\ntime.sleep = lambda seconds: None")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{listener.server_port}", "HF_HOME": str(tmp_path / "home")}
        Handler.env = env | {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        yield Handler
        listener.shutdown()


def test_dropped_connections_and_server_errors_are_outlasted(fake_hub, tmp_path):
    def prepare(name, source="hf:owner/tales"):
        return Process("prepare.py", tmp_path / "impatient.py", input=source, out_dir=tmp_path / name, env=fake_hub.env)

    faults = {"/api/": [503, "drop", 500], "train.parquet": ["drop", 503, None, None, *["drop", 500] * 4]}
    fake_hub.fault = staticmethod(
        lambda path: next((left.pop(0) for key, left in faults.items() if key in path and left), None)
    )
    assert "trying again" in prepare("hub").succeeds().err and not any(faults.values())
    run("prepare.py", input=tmp_path / "a.parquet", out_dir=tmp_path / "file")
    assert (tmp_path / "hub" / "train_00000.bin").read_bytes() == (tmp_path / "file" / "train_00000.bin").read_bytes()
    prepare("no", "hf:owner/mistyped").is_refused("owner/mistyped")
    fake_hub.fault = staticmethod(lambda path: 503 if "train.parquet" in path else None)
    prepare("down").is_refused("cannot read hf:owner/tales", "same command again")


def test_a_failure_half_way_loses_and_repeats_no_row(sources, monkeypatch):
    dataset, failures = hub.HubDataset(sources["web"]), [30, 5, 12]
    shard = dataset._dataset.shard

    def unreliable(*arguments):
        fails_at = failures.pop() if failures else None
        for number, row in enumerate(shard(*arguments)):
            if number == fails_at:
                raise ConnectionError
            yield row

    monkeypatch.setattr(hub, "_RETRY_SECONDS", [0] * 8)
    dataset._dataset.shard, dataset.location = unreliable, "owner/name"
    assert [row["text"] for row in dataset.rows(1)] == stories(40, 1) and not failures


@pytest.mark.parametrize("size", [1, 2, 4])  # whole files are shared out, and then documents
def test_ranks_are_disjoint_skip_validation_and_go_round_again(sources, dataset, monkeypatch, size):
    monkeypatch.setattr(streams, "_BLOCK_TOKENS", 500)
    tokenizer, seen = open_dataset(str(dataset))[0], []

    def documents(ids):
        return [tokenizer.decode(part) for part in np.split(ids, np.flatnonzero(ids == 1))[1:-1]]

    for rank in range(size):
        world = World(torch.device("cpu"), rank, size)
        stream = streams._Stream(sources["web"], tokenizer, Settings(block_size=16), world)
        held_out = stream.hold_out(300).val
        stream.seek([0, 0, 0, 0])
        ids = []
        while stream.place[0] == 0:
            ids.append(stream.row(2)[0])
        seen += documents(np.array([*ids, 1]))
    seen += documents(held_out.read(np.array([0]), held_out.targets + 1)[0])
    assert sorted(seen) == sorted(stories(40, 0) + stories(40, 1) + stories(40, 2))


def test_a_streamed_blend_resumes_exactly_and_says_what_another_count_does(sources, dataset, tmp_path):
    blend, settings = (
        {sources["web"]: 0.6, sources["maths"]: 0.4},
        {"tokenizer": dataset, "max_iters": 90, "eval_interval": 30},
    )
    for name, stop in (("whole", 0), ("parts", 7), ("parts", 50), ("parts", 0)):
        train(blend, tmp_path / name, **settings, ranks=2, stop_after=stop, block_size=32)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert f"val_loss/{sources['maths']}" in metrics(tmp_path / "whole")[-1]
    assert "begins a new pass" in run("train.py", "--resume", out_dir=tmp_path / "parts", max_iters=95).err
    assert column(tmp_path / "parts", "step") == list(range(1, 96))


def test_a_source_without_text_is_an_error(dataset, tmp_path):
    write_jsonl(tmp_path / "blank" / "train.jsonl", [{"text": " "}] * 5)
    Process("train.py", dataset=f"hf:{tmp_path / 'blank'}", tokenizer=dataset).is_refused("0 tokens of usable")
    Process("train.py", dataset=f"hf:{tmp_path / 'blank'}").is_refused("--tokenizer")
