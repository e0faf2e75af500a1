"""Faster decoding, applied from outside to the finished model: stand-ins for linear layers, and a token as one graph.

Neither may change what an edited model computes. An edited layer gets no stand-in, and a graph is used only after it
has given the plain logits.
"""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Cache, Transformer
from parts.devices import compiler_fallback
from parts.errors import note
from parts.generation import Step, next_logits

# Stand-ins for linear layers, since the main cost of a token is reading the weights.


class _StandIn(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias


class _SplitLinear(_StandIn):
    """A one-row matmul as a batch over slices of the weights, which runs on all cores."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        self.weight = layer.weight
        count = math.gcd(layer.out_features, 2 ** math.ceil(math.log2(torch.get_num_threads())))
        self.slices = layer.weight.detach().unflatten(0, (count, -1))

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() != self.in_features:
            return F.linear(x, self.weight, self.bias)
        columns = x.reshape(1, -1).T.expand(len(self.slices), -1, -1)  # (slices, inputs, 1)
        y = torch.bmm(self.slices, columns).view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class _CastLinear(_StandIn):
    """Keeps the 16-bit weights that autocast would make anew for each token."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(layer)
        self.weight = layer.weight
        self.cast_weight = layer.weight.detach().to(dtype)
        self.cast_bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            return F.linear(x, self.cast_weight, self.cast_bias)
        return F.linear(x, self.weight, self.bias)  # a variant has asked for full precision


class _Int8Linear(_StandIn):
    """Each row of weights as int8 with one scale."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        weight = layer.weight.detach()
        self.scales = (weight.abs().amax(1) / 127).clamp(min=1e-12).bfloat16()
        self.quantized = (weight / self.scales[:, None]).round().clamp(-127, 127).to(torch.int8)
        # torch's kernel wants bf16 activations, and rows that are whole vectors long.
        self.has_kernel = weight.is_cpu and layer.in_features % 16 == 0

    @property
    def weight(self) -> Tensor:
        return self.quantized * self.scales[:, None].float()

    def forward(self, x: Tensor) -> Tensor:
        if not self.has_kernel or x.numel() > 16 * self.in_features:  # the kernel is for a few rows
            return F.linear(x, self.weight, self.bias)
        rows = x.reshape(-1, self.in_features).bfloat16().contiguous()
        y = torch._weight_int8pack_mm(rows, self.quantized, self.scales).to(x.dtype).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def _one_row_uses_one_core() -> bool:
    """MKL does so on AMD's CPUs. On Intel's it uses them all, and splitting the weights would halve its speed."""
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _is_edited(layer: nn.Linear) -> bool:
    """Whether it is more than a matrix and a bias. A stand-in would drop the rest."""
    usual = {*vars(nn.Module()), "in_features", "out_features", "init_std"}
    holds_more = vars(layer).keys() - usual or layer.state_dict().keys() - {"weight", "bias"}
    has_parts = [*layer.children(), *layer.buffers()]
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks  # torch has no public way to ask
    return type(layer) is not nn.Linear or bool(holds_more or has_parts or has_hooks)


def speed_up_decoding(model: nn.Module, int8: bool = False, dtype: torch.dtype = torch.float32) -> None:
    """Change `model`, already on its device, in place. It can no longer be trained or saved. `dtype` is autocast's."""
    split, edited = _one_row_uses_one_core(), []
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, nn.Linear):
            continue
        if _is_edited(layer):
            edited.append(name)
        elif int8 and min(layer.weight.shape) >= 16:  # routers and the like stay exact
            model.set_submodule(name, _Int8Linear(layer))
        elif dtype != torch.float32:
            model.set_submodule(name, _CastLinear(layer, dtype))
        elif split and layer.weight.is_cpu and layer.weight.numel() >= 2**17:
            model.set_submodule(name, _SplitLinear(layer))
    if int8 and edited:
        others = f" and {len(edited) - 1} more" if len(edited) > 1 else ""
        note(f"--int8 rounds only plain linear layers. These were edited, and stay as they are: {edited[0]}{others}")


# A token as one graph. No shape may change, so the position is a tensor and attention sees the cache through a mask.


class _FixedStep:
    def __init__(self, model: Transformer, cache: Cache, rows: int) -> None:
        self.model, self.cache, self.device = model, cache, model.embedding.weight.device
        self.token = torch.zeros(rows, 1, dtype=torch.long, device=self.device)  # a graph reads these two in place
        self.position = torch.zeros(1, dtype=torch.long, device=self.device)
        self.forward = next_logits
        self.recorded: tuple[torch.cuda.CUDAGraph, Tensor] | None = None  # and the logits that each replay overwrites

    def __call__(self, token: Tensor) -> Tensor:
        self.token.copy_(token)
        self.position.fill_(self.cache.length)
        if self.recorded:
            graph, logits = self.recorded
            graph.replay()
        else:
            logits = self._run()
        self.cache.length += 1
        return logits

    def _run(self) -> Tensor:
        length, self.cache.fixed = self.cache.length, self.position
        del self.cache.length  # a graph would keep its value for ever, so code that reads it must fail now
        try:
            return self.forward(self.model, self.token, self.cache)
        finally:
            self.cache.length, self.cache.fixed = length, None

    def record(self) -> None:
        """As a CUDA graph, which launches all its kernels with one call."""
        # The weights that autocast remembers are freed when it ends, so the graph must not read them.
        dtype, enabled = torch.get_autocast_dtype(self.device.type), torch.is_autocast_enabled(self.device.type)
        with torch.cuda.device(self.device), torch.autocast(self.device.type, dtype, enabled, cache_enabled=False):
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                # Libraries set themselves up for a stream in its first pass. That pass also finds code that waits
                # for the GPU, which would break off the recording half way.
                mode = torch.cuda.get_sync_debug_mode()
                warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
                torch.cuda.set_sync_debug_mode("error")
                try:
                    self._run()
                finally:
                    torch.cuda.set_sync_debug_mode(mode)
                with torch.cuda.graph(graph, stream=stream):
                    self.recorded = graph, self._run()

    def check(self) -> None:
        """Raises an error unless it gives the plain logits. It overwrites the cache."""
        expected = self._trial(lambda token: next_logits(self.model, token, self.cache))
        error = ((self._trial(self) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max()
        has_tf32 = self.device.type == "cuda" and torch.get_float32_matmul_precision() != "highest"
        has_int8 = any(isinstance(layer, _Int8Linear) for layer in self.model.modules())
        tolerance = 3e-2 if torch.is_autocast_enabled(self.device.type) or has_tf32 or has_int8 else 1e-4
        if not error <= tolerance:
            raise _WrongLogits(f"{error:.2%} off the plain ones")

    def _trial(self, step: Step) -> Tensor:  # (positions, rows * V)
        """Three steps near the start of the cache and three further on, with plain passes between."""
        cache, length, random = self.cache, min(self.cache.capacity, 128), torch.Generator().manual_seed(0)
        text = torch.randint(self.model.config.vocab_size, (len(self.token), length), generator=random).to(self.device)
        cache.length = 0
        next_logits(self.model, text.flip(1), cache)  # in use, the cache also holds older text beyond its length
        cache.length, results = 0, []
        for position in sorted({1, 2, 3, length - 3, length - 2, length - 1} & set(range(1, length))):
            if cache.length < position:
                next_logits(self.model, text[:, cache.length : position], cache)
            results.append(step(text[:, position, None])[:8].flatten().to(torch.float32, copy=True))
        return torch.stack(results)


class _WrongLogits(Exception):
    pass


def _go_without(what: str, error: Exception) -> None:
    reason = f"{type(error).__name__.lstrip('_')}: {error}".splitlines()[0][:200]
    note(f"decoding without {what}, which this model cannot use ({reason}). It is only slower.")


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def graphed_step(model: Transformer, cache: Cache, rows: int, compile: bool) -> Step | None:
    """The fastest step on `cache` that gives the plain logits, or None for the plain one. It overwrites the cache."""
    step = _FixedStep(model, cache, rows)
    try:
        step.check()
    except Exception as error:
        _go_without("fixed shapes", error)
        return None
    if compile:
        with compiler_fallback(insist=True):
            try:
                step.forward = torch.compile(next_logits, dynamic=False)
                step.check()
            except _WrongLogits as error:
                _go_without("torch.compile", error)
                step.forward = next_logits
    if _has_graphs(step.device):
        try:
            step.record()
            step.check()
        except Exception as error:
            _go_without("a CUDA graph", error)
            step.recorded = None
    is_faster = step.recorded or step.forward is not next_logits  # by themselves, fixed shapes only add work
    return step if is_faster else None
