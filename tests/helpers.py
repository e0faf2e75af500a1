"""Running the scripts as real processes, forked from one that has already imported torch."""

import faulthandler
import json
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
AWKWARD = ["", " ", "  two  spaces ", "\n", "a\n\n\tb\n", "\u2581", "a\u2581 b\u2581\u2581", "\ufb01 \u00e9 e\u0301"]
AWKWARD += ["\U0001f426\U0001f1ec\U0001f1e7 \u4e2d\u6587", "<s></s><unk><0x41>", "\x00\x7f\u00a0\ufeff", "1+1=2"]
TINY = {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 16, "batch_size": 6, "max_iters": 12, "warmup_iters": 2}
TINY |= {"learning_rate": 0.01, "eval_interval": 4, "eval_iters": 2, "log_interval": 1, "dtype": "float32"}
TINY |= {"device": "cpu"}

STARTED = []
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "filelock",
        "sentencepiece",
        "tqdm",
        "jinja2.ext",
        "jinja2.sandbox",
    ]
)


def stories(count, seed=0):
    """Distinct documents with enough pattern for a tiny model to learn."""
    rng = random.Random(seed)
    who, does = ["The wren", "A fox", "Old Tom", "My sister"], ["found", "lost", "painted", "wanted", "hid"]
    what = ["a red ball", "the green hat", "two apples", "some bread", "a caf\u00e9 sign"]

    def sentence():
        return f"{rng.choice(who)} {rng.choice(does)} {rng.choice(what)}.{rng.choice('   ' + chr(10))}"

    return [f"{''.join(sentence() for _ in range(rng.randint(2, 6)))}The end {seed}-{n}." for n in range(count)]


def write_text(path, documents):
    path.write_text("\n<|endoftext|>\n".join(documents), "utf-8")
    return path


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def _child(script, arguments, folder, cwd, env):
    for number, name, mode in ((0, "in", os.O_RDONLY), (1, "out", os.O_WRONLY), (2, "err", os.O_WRONLY)):
        os.dup2(os.open(Path(folder, name), mode), number)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    faulthandler.register(signal.SIGUSR2, 2)  # shows where a process hangs
    os.chdir(cwd)
    os.environ.update(env)
    # A fork must not find, in this checkout, the files that it has deleted.
    sys.path[:] = [str(script.parent), *(path for path in sys.path if script.parent == ROOT or Path(path) != ROOT)]
    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), run_name="__main__")


class Process:
    def __init__(self, script, *arguments, cwd=None, env=None, stdin="", root=ROOT, **settings):
        self._folder = tempfile.TemporaryDirectory()
        for name, text in (("in", stdin), ("out", ""), ("err", "")):
            Path(self._folder.name, name).write_text(text)
        arguments = [*map(str, arguments), *flags(settings)]
        where = (self._folder.name, cwd or self._folder.name, env or {})
        self.process = _processes.Process(target=_child, args=(root / script, arguments, *where))
        self.process.start()
        STARTED.append(self.process)

    out = property(lambda self: Path(self._folder.name, "out").read_bytes().decode())
    err = property(lambda self: Path(self._folder.name, "err").read_bytes().decode())
    code = property(lambda self: self.process.exitcode)

    def send(self, number):
        os.kill(self.process.pid, number)
        return self

    def wait(self, seconds=300):
        self.process.join(seconds)
        if self.code is None:
            self.send(signal.SIGUSR2).process.join(1)
            self.process.kill()
            raise TimeoutError(self.err)
        return self

    def succeeds(self):
        assert self.wait().code == 0, self.err
        return self

    def is_refused(self, *words):
        """A short message with these words, a non-zero exit and no traceback."""
        assert self.wait().code == 1 and "Traceback" not in self.err, self.err
        message = self.err.partition("error: ")[2]
        assert message.count("\n") == 1 and all(word in message for word in words), self.err
        return self


def run(script, *arguments, **settings):
    return Process(script, *arguments, **settings).succeeds()


def start_training(dataset, out_dir, *arguments, **settings):
    return Process("train.py", *arguments, **TINY | {"dataset": dataset, "out_dir": out_dir} | settings)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_ranks(count, *arguments, **settings):
    """Processes set up as torchrun would, without its seconds of start-up."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [start_training(*arguments, env=shared | {"RANK": str(rank)}, **settings) for rank in range(count)]


def train(*arguments, ranks=1, **settings):
    started = start_ranks(ranks, *arguments, **settings) if ranks > 1 else [start_training(*arguments, **settings)]
    return [process.succeeds() for process in started][0]


def torchrun(options, *arguments, **settings):
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options.split()]
    command += [str(ROOT / "train.py"), *map(str, arguments), *flags(TINY | settings)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def metrics(out_dir):
    path = Path(out_dir, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def column(out_dir, key):
    return [line[key] for line in metrics(out_dir) if key in line]


def saved(out_dir, name="latest.pt"):
    return torch.load(Path(out_dir, name), weights_only=True)


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir() if path.is_file()}


def assert_same_run(one, other):
    """Bit for bit: weights, and all that was logged but time and memory."""
    for name in ("latest.pt", "best.pt"):
        torch.testing.assert_close(saved(one, name)["model"], saved(other, name)["model"], rtol=0, atol=0)
    timing = dict.fromkeys(("seconds", "tokens_per_s", "peak_memory_gb"))
    assert [line | timing for line in metrics(one)] == [line | timing for line in metrics(other)]


def assert_close_runs(one, other):
    for key in ("step", "tokens", "loss", "grad_norm", "val_loss", "train_loss"):
        torch.testing.assert_close(column(one, key), column(other, key), rtol=2e-3 if "norm" in key else 2e-4, atol=0)


def open_data(dataset, rank=0, size=1, **settings):
    """As one of `size` processes of a run would."""
    from parts.batches import Corpus, Data, count_windows
    from parts.datasets import open_blend
    from parts.distributed import World
    from train import Settings

    dataset = dataset if isinstance(dataset, dict) else str(dataset)
    cfg = Settings(dataset=dataset, **settings)
    tokenizer, sources = open_blend(list(dataset) if isinstance(dataset, dict) else [dataset])
    if cfg.epochs:
        rows = sum(count_windows(each.train, cfg.block_size, cfg.stride) for each in sources)
        cfg.max_iters = -int(-cfg.epochs * rows // cfg.batch_size)
    return Data(Corpus(tokenizer, sources, World(torch.device("cpu"), rank, size)), cfg)


def randomised(model, seed=0):
    """With weights of zero, as some start, many faults would not show."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    return model.eval()


def fork_with(folder, edits, file="model.py"):
    """A copy of the source, with each (old, new) of `edits` made in that file."""
    fork = folder / "fork"
    for name in ("parts", "extras", "variants"):
        shutil.copytree(ROOT / name, fork / name)
    for path in ROOT.glob("*.py"):
        shutil.copy2(path, fork)
    source = (fork / file).read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (fork / file).write_text(source)
    return fork
