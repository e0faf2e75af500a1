"""hf: sources, through the real `datasets` library, on local files and a loopback server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import Process, assert_same_run, column, metrics, run, stories, train, write_jsonl

from parts import hub, streams
from parts.errors import UserError
from parts.processes import World
from parts.shards import open_dataset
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
def server():
    """Serves JSON Lines. `faults` says what becomes of the next requests for the body."""

    class Handler(BaseHTTPRequestHandler):
        body = "".join(json.dumps({"text": text}) + "\n" for text in stories(300)).encode()
        faults = []

        def do_HEAD(self, status=200):
            self.send_response(status)
            self.send_header("Content-Length", str(len(self.body) if status == 200 else 0))
            self.end_headers()

        def do_GET(self):
            fault = self.faults.pop(0) if self.faults else None
            self.do_HEAD(503 if fault == "503" else 200)
            self.wfile.write({"503": b"", "drop": self.body[:999], None: self.body}[fault])

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"hf:http://127.0.0.1:{listener.server_port}/data.jsonl", Handler.faults
        listener.shutdown()


def test_dropped_connections_and_server_errors_are_retried(server, monkeypatch):
    monkeypatch.setattr(hub, "_RETRY_SECONDS", [0] * 8)
    name, faults = server
    faults += ["503", "drop"]
    dataset = hub.HubDataset(name)
    faults += ["drop", "503", "503", "drop", "drop"]
    assert [row["text"] for row in dataset.rows(0)] == stories(300) and not faults
    faults += ["503"] * 200
    with pytest.raises(UserError, match="cannot read hf:http"):
        list(dataset.rows(0))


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
        world = World(torch.device("cpu"))
        world.rank, world.size = rank, size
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
