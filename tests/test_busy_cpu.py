"""How threads wait, in a real process on two CPUs. bench/busy.py has the speeds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.skipif(
    not Path("/proc/self/schedstat").exists() or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs"
)

CROWDED = """
import os, subprocess, sys, threading, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from parts.devices import give_way_when_busy

rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
give_way_when_busy()
deadline = time.monotonic() + 30
while threading.active_count() == 2 and time.monotonic() < deadline:
    torch.ones(2**20).sum()
print(threading.active_count())
for rival in rivals:
    rival.kill()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("env", "threads"), [({}, 3), ({"GOMP_SPINCOUNT": "9"}, 1)])
def test_idle_threads_are_started_in_a_crowd_unless_the_user_has_decided(env, threads):
    others = {key: value for key, value in os.environ.items() if key not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    env = others | env | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", CROWDED], cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{threads}\n"), done.stderr
