"""Decoding a token without any shape changing, so that it can be one compiled graph and one CUDA graph.

The position is a tensor, and attention sees the whole cache through a mask. Not every edit of the model can work
that way, so each form of the step is first compared with the plain one.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from model import Cache, Context, Transformer
from parts.compiler import compiler_fallback
from parts.errors import note
from parts.fast_decoding import Int8Linear

Step = Callable[[Tensor], Tensor]  # the next token of each row, (rows, 1), to the logits after it, (rows, V)
_Pass = Callable[[], Tensor]  # reads its token and position from tensors that stay in place


def _forward(model: Transformer, tokens: Tensor, cache: Cache) -> Tensor:
    return model.to_logits(model.hidden_states(Context(tokens, cache=cache)))[:, -1]


class _FixedStep:
    def __init__(self, model: Transformer, cache: Cache, rows: int) -> None:
        device = model.embedding.weight.device
        self.model, self.cache = model, cache
        self.token = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.forward = _forward
        self.replay: _Pass | None = None

    def __call__(self, token: Tensor) -> Tensor:
        self.token.copy_(token, non_blocking=self.token.is_cuda)
        self.position.fill_(self.cache.length)
        logits = self.replay() if self.replay else self.run()
        self.cache.length += 1
        return logits

    def run(self) -> Tensor:
        length, self.cache.fixed = self.cache.length, self.position
        del self.cache.length  # a graph would keep its value for ever, so code that reads it must fail now
        try:
            return self.forward(self.model, self.token, self.cache)
        finally:
            self.cache.length, self.cache.fixed = length, None


def _record(run: _Pass, device: torch.device) -> _Pass:
    """`run` as a CUDA graph, which launches all its kernels with one call. Each replay overwrites the last result."""
    # The weights that autocast remembers are freed when it ends, so the graph must not read them.
    dtype, enabled = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    with torch.cuda.device(device), torch.autocast(device.type, dtype, enabled, cache_enabled=False):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # Libraries set themselves up for a stream in its first pass. That pass also finds code that waits for
            # the GPU, which would break off the recording half way.
            mode = torch.cuda.get_sync_debug_mode()
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
            try:
                run()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
            with torch.cuda.graph(graph, stream=stream):
                logits = run()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


class _Check:
    """Runs a step on three tokens near the start of the cache and three further on, with plain passes between."""

    def __init__(self, model: Transformer, cache: Cache, rows: int) -> None:
        self.model, self.cache = model, cache
        device, length = model.embedding.weight.device, min(cache.capacity, 128)
        random = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(model.config.vocab_size, (rows, length), generator=random).to(device)
        self.positions = sorted({1, 2, 3, length - 3, length - 2, length - 1} & set(range(1, length)))
        self.expected = self._logits(lambda token: _forward(model, token, cache))
        has_tf32 = device.type == "cuda" and torch.get_float32_matmul_precision() != "highest"
        has_int8 = any(isinstance(layer, Int8Linear) for layer in model.modules())
        self.tolerance = 3e-2 if torch.is_autocast_enabled(device.type) or has_tf32 or has_int8 else 1e-4

    def _logits(self, step: Step) -> Tensor:  # (positions, rows * V)
        self.cache.length = 0
        self._plainly(self.tokens.flip(1))  # in use, the cache also holds older text beyond its length
        self.cache.length, results = 0, []
        for position in self.positions:
            if self.cache.length < position:
                self._plainly(self.tokens[:, self.cache.length : position])
            logits = step(self.tokens[:, position : position + 1])
            results.append(logits[:8].flatten().to(torch.float32, copy=True))
        return torch.stack(results)

    def _plainly(self, tokens: Tensor) -> None:
        self.model.hidden_states(Context(tokens, cache=self.cache))

    def run(self, step: Step) -> None:
        errors = (self._logits(step) - self.expected).norm(dim=1) / self.expected.norm(dim=1).clamp(min=1e-30)
        for position, error in zip(self.positions, errors.tolist(), strict=True):
            if not error <= self.tolerance:
                raise _Differs(f"its logits at position {position} are {error:.2%} off the plain ones")


class _Differs(Exception):
    pass


def _give_up(what: str, error: Exception) -> None:
    reason = str(error) if isinstance(error, _Differs) else f"{type(error).__name__}: {error}".splitlines()[0]
    note(f"decoding without {what}, which this model cannot use ({reason[:200]}). It is only slower.")


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def fixed_step(model: Transformer, cache: Cache, rows: int, compile: bool) -> Step | None:
    """The fastest step on `cache` that gives the plain logits, or None for the plain one. It empties the cache."""
    step, device = _FixedStep(model, cache, rows), model.embedding.weight.device
    try:
        check = _Check(model, cache, rows)
        check.run(step)
    except Exception as error:
        _give_up("fixed shapes", error)
        return None
    if compile:
        step.forward = torch.compile(_forward, dynamic=False)
        with compiler_fallback(insist=True):
            try:
                check.run(step)
            except _Differs as error:
                _give_up("torch.compile", error)
                step.forward = _forward
    if _has_graphs(device):
        try:
            step.replay = _record(step.run, device)
            check.run(step)
        except Exception as error:
            _give_up("a CUDA graph", error)
            step.replay = None
    cache.length = 0
    is_faster = step.replay or step.forward is not _forward  # by themselves, fixed shapes only add work
    return step if is_faster else None
