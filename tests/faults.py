"""Things that go wrong inside a running script. Each becomes a config file, so it reaches torchrun's workers too."""

import ctypes
import itertools
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

_numbers = itertools.count()


def at_start(folder, function, *arguments):
    """A config file that calls this function of this module in each process."""
    path = folder / f"fault_{next(_numbers)}.py"
    call = pickle.dumps(partial(function, *arguments))
    path.write_text(f"import pickle, sys\nsys.path.append({str(Path(__file__).parent)!r})\npickle.loads({call!r})()\n")
    return path


def during(folder, steps, action, *arguments, rank=None, training=True):
    """One that calls `action` after each training pass of these steps (None is all), or each later other pass.

    Steps count from 0 in each process. If the action returns a number, it multiplies the objective.
    """
    return at_start(folder, _watch_passes, steps, partial(action, *arguments), rank, training)


def _watch_passes(steps, action, rank, training):
    batches = []

    def after_pass(module, inputs, output):
        if type(module).__name__ != "Transformer" or not hasattr(output, "objective"):
            return None
        is_trial = len(inputs[0]) == 1
        if module.training and not is_trial and not (batches and torch.equal(batches[-1], inputs[0])):
            batches.append(inputs[0])
        is_due = batches and (steps is None or len(batches) - 1 in steps) and module.training == training
        if is_due and rank in (None, int(os.environ.get("RANK", 0))) and (factor := action()):
            return output._replace(objective=output.objective * factor)
        return None

    torch.nn.modules.module.register_module_forward_hook(after_pass)


def scale(factor):
    return factor


def send(number):
    os.kill(os.getpid(), number)


def hang():
    print("stuck", flush=True)
    time.sleep(999)


def lose_time_once_training(out_dir, seconds):
    if out_dir.exists():
        time.sleep(seconds)


def pause_once_training(out_dir, marker, seconds):
    """As Ctrl-Z and fg would."""
    if len(list(out_dir.glob("metrics.jsonl"))) and not marker.exists():
        marker.touch()
        subprocess.Popen(f"sleep {seconds}; kill -CONT {os.getpid()}", shell=True)
        send(signal.SIGSTOP)


def run_out_of_memory():
    torch.empty(2**58)


def die_once(marker):
    if not marker.exists():
        marker.touch()
        send(signal.SIGKILL)


def interrupt_with_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    send(signal.SIGINT)


def delete_shards(folder):
    for shard in folder.glob("*.bin"):
        shard.unlink(missing_ok=True)


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (99999, 99999))


def ignore(number):
    signal.signal(number, signal.SIG_IGN)


def uninstall(package):
    sys.modules[package] = None


def forbid_links():
    def link(*_):
        raise PermissionError

    os.link = link


def imitate_windows(out_dir):
    """Few signals, and no way to move or replace a file that is open or mapped, here or for a moment elsewhere."""
    for name in ("SIGUSR1", "SIGHUP", "SIGQUIT", "SIGKILL"):
        delattr(signal, name)
    del os.sysconf, os.fork
    read_elsewhere = {"latest.pt", "best.pt"}

    def audit(event, arguments):
        if event not in ("os.rename", "os.remove") or str(out_dir) not in str(arguments[0]):
            return
        in_use = Path("/proc/self/maps").read_text().splitlines()
        in_use += [os.path.realpath(descriptor) for descriptor in Path("/proc/self/fd").iterdir()]
        for path in map(str, arguments[: 1 + (event == "os.rename")]):
            assert path.endswith(".lock") or not any(line.endswith(path) for line in in_use), f"{path} is in use"
        if event == "os.rename" and arguments[0].endswith(".tmp") and Path(arguments[1]).name in read_elsewhere:
            read_elsewhere.remove(Path(arguments[1]).name)
            raise PermissionError(13, "Access is denied")

    sys.addaudithook(audit)


def die_at_a_rename(count, word):
    """Just before the `count`th one whose paths hold `word`."""
    seen = itertools.count(1)

    def audit(event, arguments):
        if event == "os.rename" and word in f"{arguments[0]}{arguments[1]}" and next(seen) == count:
            send(signal.SIGKILL)

    sys.addaudithook(audit)


def count_compilations(path):
    """Keep in `path` the shape of the activations of each graph that rank 0 compiles."""

    def backend(graph, inputs):
        if os.environ["RANK"] == "0":
            with open(path, "a") as file:
                shape = next(each.shape for each in inputs if not isinstance(each, torch.nn.Parameter))
                print(",".join(map(str, shape)), file=file)
        return graph

    torch.compile = partial(torch.compile, backend=backend)


def note_batch_sizes(path):
    """Keep in `path` the rows of each batch that the model is given."""

    def before_pass(module, inputs):
        if type(module).__name__ == "Transformer":
            with open(path, "a") as file:
                print(len(inputs[0]), file=file)

    torch.nn.modules.module.register_module_forward_pre_hook(before_pass)


def obey_permissions():
    """Even as root: on Linux, give up the capability to ignore them."""
    if sys.platform == "linux" and os.geteuid() == 0:
        header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        libc = ctypes.CDLL(None)
        assert libc.capget(header, sets) == 0
        sets[0] &= ~2  # CAP_DAC_OVERRIDE
        assert libc.capset(header, sets) == 0


def die_at_a_change(count, folder):
    """Just before the `count`th time that a file in `folder` is renamed or removed."""
    seen = itertools.count(1)

    def audit(event, arguments):
        is_change = event in ("os.rename", "os.remove") and os.path.exists(arguments[0])
        if is_change and str(folder) in str(arguments[0]) and next(seen) == count:
            send(signal.SIGKILL)

    sys.addaudithook(audit)
