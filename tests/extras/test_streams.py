"""hf: sources, through the real `datasets` library, on local files and a loopback server."""

import io
import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import Process, assert_same_run, column, metrics, run, saved, start_training, stories, train, write_jsonl

from extras import streams
from parts import hub
from parts.datasets import open_dataset
from parts.distributed import World
from parts.documents import Chunk
from parts.encoding import encode_chunk
from train import Settings


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """One of three Parquet files with a validation split, and others of a single JSON Lines file."""
    folder = tmp_path_factory.mktemp("sources")
    (folder / "web").mkdir()
    for seed, name in enumerate(["train-0", "train-1", "train-2", "validation"]):
        pyarrow.parquet.write_table(
            pyarrow.table({"text": stories(40, seed)}), folder / "web" / f"{name}.parquet", row_group_size=9
        )
    write_jsonl(folder / "maths" / "train.jsonl", [{"content": text.upper()} for text in stories(30, 7)])
    for seed, name in enumerate(["many", "more"], 7):
        write_jsonl(folder / name / "train.jsonl", [{"text": text} for text in stories(400, seed)])
    return {name: f"hf:{folder / name}" for name in ("web", "maths", "many", "more")}


def test_prepare_from_a_hub_dataset_equals_prepare_from_its_files(sources, tmp_path):
    folder = sources["web"].removeprefix("hf:")
    run("prepare.py", input=sources["web"], val_split="validation", out_dir=tmp_path / "hub", max_tokens=2500)
    run(
        "prepare.py", input=f"{folder}/train-*", val_input=f"{folder}/val*", out_dir=tmp_path / "files", max_tokens=2500
    )
    for name in ("train_00000.bin", "val_00000.bin"):
        assert (tmp_path / "hub" / name).read_bytes() == (tmp_path / "files" / name).read_bytes()
    Process("prepare.py", input=sources["web"], split="tset", out_dir=tmp_path / "no").is_refused("tset", "validation")


def parquet(texts):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), data := io.BytesIO(), row_group_size=500)
    return data.getvalue()


OLD, NEW = "1" * 40, "2" * 40


@pytest.fixture
def fake_hub(tmp_path):
    """The Hub's API on loopback, with the dataset owner/tales at commit `head`. `fault(path)` may spoil any answer."""
    (tmp_path / "a.parquet").write_bytes(parquet(stories(3000)))

    class Handler(BaseHTTPRequestHandler):
        fault = staticmethod(lambda path: None)
        head, commits = OLD, {OLD: {"train.parquet": (tmp_path / "a.parquet").read_bytes()}}

        def answer(self):
            path, asked = self.path.partition("?")[0], self.rfile.read(int(self.headers.get("Content-Length", 0)))
            commit = next((sha for sha in self.commits if sha in path), OLD if path.endswith("/v1") else self.head)
            status, body, name, files = 200, b"", path.rpartition("/")[2], self.commits[commit]
            if "/owner/tales" not in path:
                status = 404
            elif "/resolve/" in path:
                status, body = (200, files[name]) if name in files else (404, b"")
            elif "/tree/" in path or "/paths-info/" in path:
                listing = [{"type": "file", "path": n, "size": len(data), "oid": "0" * 40} for n, data in files.items()]
                body = json.dumps([e for e in listing if not asked or e["path"].encode() in asked]).encode()
            else:
                body = json.dumps({"id": "owner/tales", "sha": commit, "siblings": []}).encode()
            if span := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2] or len(body)) + 1]
            fault = self.fault(path)
            self.send_response(fault if fault in (500, 503) else 429 if isinstance(fault, tuple) else status)
            if isinstance(fault, tuple):
                self.send_header(*fault)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", commit)
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound" if "/owner/tales" in path else "RepoNotFound")
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *arguments):
            pass

    (tmp_path / "impatient.py").write_text(
        "import time\ntime.sleep = lambda seconds: seconds > 100 and print('slept', seconds)"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{listener.server_port}", "HF_HOME": str(tmp_path / "home")}
        Handler.env = env | {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        yield Handler
        listener.shutdown()


@pytest.mark.slow
def test_dropped_connections_and_server_errors_are_outlasted(fake_hub, tmp_path):
    def prepare(name, source="hf:owner/tales"):
        return Process("prepare.py", tmp_path / "impatient.py", input=source, out_dir=tmp_path / name, env=fake_hub.env)

    limits = [("Retry-After", "250"), ("RateLimit", '"api";r=0;t=270'), ("RateLimit", '"resolvers";r=0;t=290')]
    faults = {
        "/api/": [*limits[:2], 503, "drop", 500],
        "train.parquet": ["drop", 503, None, None, limits[2], *["drop", 500] * 4],
    }
    fake_hub.fault = staticmethod(
        lambda path: next((left.pop(0) for key, left in faults.items() if key in path and left), None)
    )
    process = prepare("hub").succeeds()
    assert "trying again" in process.err and "HF_TOKEN" in process.err and not any(faults.values())
    waits = [float(seconds) for seconds in re.findall(r"slept (\S+)", process.out)]
    assert waits[:3] == pytest.approx([250, 270, 290], abs=1)
    run("prepare.py", input=tmp_path / "a.parquet", out_dir=tmp_path / "file")
    assert (tmp_path / "hub" / "train_00000.bin").read_bytes() == (tmp_path / "file" / "train_00000.bin").read_bytes()
    prepare("no", "hf:owner/mistyped").is_refused("owner/mistyped")


@pytest.mark.slow
def test_a_prepare_keeps_to_one_commit(fake_hub, dataset, tmp_path):
    def prepare(name, source="hf:owner/tales"):
        settings = {"input": source, "out_dir": tmp_path / name, "tokenizer": dataset, "tokenizer_sample_mb": 0.01}
        return Process(
            "prepare.py", tmp_path / "impatient.py", **settings, shard_tokens=5000, workers=1, env=fake_hub.env
        )

    fake_hub.commits[OLD] = {"train-1.parquet": parquet(stories(600, 1)), "train-2.parquet": parquet(stories(9, 2))}
    fake_hub.commits[NEW] = fake_hub.commits[OLD] | {"train-0.parquet": parquet(stories(9))}
    fake_hub.fault = staticmethod(lambda path: 503 if "train-2" in path else None)
    prepare("parts").is_refused("cannot read hf:owner/tales", "HF_TOKEN", "same command again")
    fake_hub.head, fake_hub.fault = NEW, staticmethod(lambda path: None)
    assert "continuing" in prepare("parts").succeeds().err
    assert OLD in prepare("tagged", "hf:owner/tales@v1").succeeds().out
    metas = [json.loads((tmp_path / name / "meta.json").read_text()) for name in ("parts", "tagged")]
    assert metas[0]["shards"] == metas[1]["shards"] and metas[0]["versions"] == {"hf:owner/tales": OLD}
    assert sum(split["documents"] for split in metas[0]["splits"].values()) == 609
    prepare("parts").is_refused("has changed", OLD, "--overwrite")


@pytest.mark.slow
def test_an_outage_saves_a_streamed_run_which_then_goes_on_at_its_commit(fake_hub, dataset, tmp_path):
    def start(name):
        settings = {"tokenizer": dataset, "max_iters": 60, "eval_interval": 0, "block_size": 32, "env": fake_hub.env}
        return start_training("hf:owner/tales", tmp_path / name, tmp_path / "impatient.py", **settings)

    fake_hub.commits[OLD] = {f"train-{n}.parquet": parquet(stories(80 if n == 0 else 20, n)) for n in range(3)}
    fake_hub.commits[NEW] = {"train-0.parquet": parquet(stories(80, 9))}
    assert "starts again" in start("whole").succeeds().err
    last = random.Random("1337 0").sample(range(3), 3)[-1] or 2
    fake_hub.fault = staticmethod(lambda path: 503 if f"train-{last}" in path else None)
    assert "cannot read hf:owner/tales" in start("parts").wait().err and 0 < saved(tmp_path / "parts")["step"] < 60
    fake_hub.head, fake_hub.fault = NEW, staticmethod(lambda path: None)
    assert OLD in start("parts").succeeds().err
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_files_of_unequal_size_are_shared_evenly(dataset, tmp_path):
    texts = [stories(20 if number % 5 == 0 else 150, number) for number in range(14)]
    for number, part in enumerate(texts):
        write_jsonl(tmp_path / f"train-{number:02d}.jsonl", [{"text": text} for text in part])
    tokenizer, counts = open_dataset(str(dataset))[0], []
    stream = streams._Stream(f"hf:{tmp_path}", tokenizer, vars(Settings()), World(torch.device("cpu")))
    for rank in range(8):
        stream.world = World(torch.device("cpu"), rank, 8)
        stream.seek([0, 0, 0, 0])
        counts.append(0)
        while stream.place[0] == 0:
            stream.row(2)
            counts[-1] += 1
    assert sum(counts) == sum(len(tokenizer.encode(text)) + 1 for part in texts for text in part)
    assert max(counts) < 1.15 * min(counts)


def test_a_failure_half_way_loses_and_repeats_no_row(sources, monkeypatch):
    dataset, failures = hub.HubDataset(sources["web"]), [30, 5, 12]
    shard = dataset._dataset.shard

    def unreliable(*arguments):
        fails_at = failures.pop() if failures else None
        for number, batch in enumerate(shard(*arguments).iter(1)):
            if number == fails_at:
                raise ConnectionError
            yield batch

    monkeypatch.setattr(hub, "_RETRY_SECONDS", [0] * 8)
    dataset._dataset.shard = lambda *arguments: SimpleNamespace(iter=lambda size: unreliable(*arguments))
    dataset.location = "owner/name"
    assert [row["text"] for row in dataset.rows(1)] == stories(40, 1) and not failures


@pytest.mark.parametrize("size", [1, 2, 4])  # whole files are shared out, and then documents
def test_ranks_are_disjoint_skip_validation_and_go_round_again(sources, dataset, monkeypatch, size):
    monkeypatch.setattr(streams, "_BLOCK_TOKENS", 500)
    tokenizer, seen = open_dataset(str(dataset))[0], []

    def documents(ids):
        return [tokenizer.decode(part) for part in np.split(ids, np.flatnonzero(ids == 1))[1:-1]]

    for rank in range(size):
        world = World(torch.device("cpu"), rank, size)
        stream = streams._Stream(sources["web"], tokenizer, vars(Settings(block_size=16)), world)
        held_out = stream.hold_out(300).val
        stream.seek([0, 0, 0, 0])
        ids = []
        while stream.place[0] == 0:
            ids.append(stream.row(2)[0])
        seen += documents(np.array([*ids, 1]))
    seen += documents(held_out.read(np.array([0]), held_out.targets + 1)[0])
    assert sorted(seen) == sorted(stories(40, 0) + stories(40, 1) + stories(40, 2))


@pytest.mark.parametrize(("weights", "size", "batch_size"), [((1, 1), 2, 2), ((3, 1), 8, 8), ((1, 1), 8, 3)])
def test_the_processes_together_see_nearly_all_documents_in_one_pass(sources, dataset, weights, size, batch_size):
    tokenizer, names, seen = open_dataset(str(dataset))[0], [sources["many"], sources["more"]], [[], []]
    cfg = Settings(dataset=dict(zip(names, weights, strict=True)), batch_size=batch_size, block_size=32, eval_iters=1)
    world = World(torch.device("cpu"))
    opened = streams.open_streams(names, tokenizer, vars(cfg), world, None)
    tokens = sum(len(tokenizer.encode(text)) + 1 for text in stories(400, 8))
    steps = int(0.9 * tokens / 32 / batch_size * sum(weights) / weights[1])  # nine tenths of a pass over the second
    for rank in range(size):
        world = World(torch.device("cpu"), rank, size)
        for source in opened.sources:
            source.stream.world = world
        opened.world = world
        data = opened.data_loader(cfg, None)
        batches = [batch for step in range(steps) for batch in data.read_step(step)]
        for number, found in enumerate(seen):
            rows = [batch.tokens[(batch.sources == number) & (batch.targets[:, 0] >= 0)] for batch in batches]
            found += re.findall(r"The end \d+-\d+\.", tokenizer.decode(torch.cat(rows).flatten().tolist()))
    for found in seen:
        assert len(set(found)) > 0.85 * 400
    assert len(seen[1]) - len(set(seen[1])) < 0.03 * 400


def test_documents_encoded_together_get_the_ids_that_each_would_alone(dataset, monkeypatch):
    monkeypatch.setattr(streams, "_BATCH_CHARS", 300)
    tokenizer = open_dataset(str(dataset))[0]
    documents = [[Chunk(text[:30], True), Chunk(text[30:], False)] for text in stories(20)]
    alone = [np.concatenate([encode_chunk(tokenizer, chunk).tokens for chunk in each]).tolist() for each in documents]
    assert [ids.tolist() for _, ids in streams._encoded(documents, tokenizer)] == alone


@pytest.mark.slow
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
