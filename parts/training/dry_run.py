"""--dry_run: time a few real steps, and project the whole run from them."""

import statistics
import time
from collections.abc import Callable
from datetime import timedelta

from parts.devices import peak_memory
from parts.training.run import Run


def project_run(run: Run, update: Callable[[], object]) -> None:
    update()  # the first step also allocates the optimizer's state
    times: list[float] = []
    while len(times) < 10 and not run.world.any(sum(times) > 5):
        began = time.monotonic()
        update()
        times.append(time.monotonic() - began)
    seconds, memory = statistics.median(times), peak_memory(run.world.device)
    steps, tokens = max(0, run.cfg.max_iters - run.progress.step), run.data.rows_per_step * run.cfg.block_size
    run.world.leave()
    if run.world.rank == 0:
        print(run.summary)
        print(f"step time: {seconds:.3f} s, or {tokens / seconds:,.0f} tokens/s")
        print(f"peak memory: {memory / 1e9:.2f} GB a process" if memory else "peak memory: not known on this system")
        print(
            f"projected duration: {timedelta(seconds=round(steps * seconds))} for {steps:,} steps, without evaluation"
        )
