"""Two speed-ups for decoding with a finished model: faster linear layers, and running each step as one graph.

Neither may change what an edited model computes. An edited layer is not replaced, and a graph is used only after its
logits have matched those of ordinary decoding.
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

# These classes replace nn.Linear, because reading the weights is the main cost of a decoding step.


class _LinearReplacement(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.bias = layer.bias


class _SplitLinear(_LinearReplacement):
    """Computes a one-row matmul as a batched matmul over slices of the weights, so that it uses all cores."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        self.weight = layer.weight
        threads = 2 ** math.ceil(math.log2(torch.get_num_threads()))  # rounded up to a power of two
        count = math.gcd(layer.out_features, threads)
        self.slices = layer.weight.detach().unflatten(0, (count, -1))  # (slices, outputs / slices, inputs)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() != self.in_features:
            return F.linear(x, self.weight, self.bias)
        columns = x.reshape(1, -1).T.expand(len(self.slices), -1, -1)  # (slices, inputs, 1)
        y = torch.bmm(self.slices, columns).view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class _CastLinear(_LinearReplacement):
    """Keeps a 16-bit copy of the weights, which autocast would otherwise cast again for each token."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(layer)
        self.weight = layer.weight
        self.cast_weight = layer.weight.detach().to(dtype)
        self.cast_bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            return F.linear(x, self.cast_weight, self.cast_bias)
        return F.linear(x, self.weight, self.bias)  # A variant has turned autocast off.


class _Int8Linear(_LinearReplacement):
    """Stores the weights as int8, with one scale for each row."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        weight = layer.weight.detach()
        self.scales = (weight.abs().amax(1) / 127).clamp(min=1e-12).bfloat16()
        self.quantized = (weight / self.scales[:, None]).round().clamp(-127, 127).to(torch.int8)
        # torch's CPU kernel needs bf16 activations, and a row length that is a multiple of the SIMD width.
        self.has_kernel = weight.is_cpu and layer.in_features % 16 == 0

    @property
    def weight(self) -> Tensor:
        return self.quantized * self.scales[:, None].float()

    def forward(self, x: Tensor) -> Tensor:
        if not self.has_kernel or x.numel() > 16 * self.in_features:  # The kernel is meant for a few rows.
            return F.linear(x, self.weight, self.bias)
        rows = x.reshape(-1, self.in_features).bfloat16().contiguous()
        y = torch._weight_int8pack_mm(rows, self.quantized, self.scales).to(x.dtype).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def _one_row_uses_one_core() -> bool:
    """MKL runs a one-row matmul on one core of an AMD CPU. On Intel it uses all, and splitting halves the speed."""
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _is_edited(layer: nn.Linear) -> bool:
    """Return whether the layer is more than a weight and a bias. A replacement would lose the rest."""
    usual = {*vars(nn.Module()), "in_features", "out_features", "init_std"}
    holds_more = vars(layer).keys() - usual or layer.state_dict().keys() - {"weight", "bias"}
    has_parts = [*layer.children(), *layer.buffers()]
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks  # torch has no public API for this.
    return type(layer) is not nn.Linear or bool(holds_more or has_parts or has_hooks)


def speed_up_decoding(model: nn.Module, int8: bool = False, dtype: torch.dtype = torch.float32) -> None:
    """Replace the linear layers in place. `dtype` is the one that autocast will use.

    The model must already be on its device. Afterwards, it can no longer be trained or saved.
    """
    should_split = _one_row_uses_one_core()
    edited = []
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, nn.Linear):
            continue
        if _is_edited(layer):
            edited.append(name)
        elif int8 and min(layer.weight.shape) >= 16:  # Small layers, such as MoE routers, stay exact.
            model.set_submodule(name, _Int8Linear(layer))
        elif dtype != torch.float32:
            model.set_submodule(name, _CastLinear(layer, dtype))
        elif should_split and layer.weight.is_cpu and layer.weight.numel() >= 2**17:
            model.set_submodule(name, _SplitLinear(layer))
    if int8 and edited:
        others = f" and {len(edited) - 1} more" if len(edited) > 1 else ""
        note(f"--int8 rounds only plain linear layers. These were edited, and stay as they are: {edited[0]}{others}")


# The rest of this file runs a decoding step as one graph. No shape may change between steps, so the position is a
# tensor, and attention reads the whole KV cache through a mask.


class _FixedStep:
    def __init__(self, model: Transformer, cache: Cache, rows: int) -> None:
        self.model = model
        self.cache = cache
        self.device = model.embedding.weight.device
        # A graph reads its inputs from fixed addresses, so these two are updated in place.
        self.token = torch.zeros(rows, 1, dtype=torch.long, device=self.device)
        self.position = torch.zeros(1, dtype=torch.long, device=self.device)
        self.forward = next_logits
        # This holds the CUDA graph, and the logits that each replay overwrites.
        self.recorded: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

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
        length = self.cache.length
        self.cache.fixed = self.position
        del self.cache.length  # A graph would freeze this value, so any code that reads it must fail now.
        try:
            return self.forward(self.model, self.token, self.cache)
        finally:
            self.cache.length = length
            self.cache.fixed = None

    def record(self) -> None:
        """Record the step as a CUDA graph, which launches all its kernels with one call."""
        # Autocast frees its cached weights when it exits, so the graph must not read them.
        dtype = torch.get_autocast_dtype(self.device.type)
        enabled = torch.is_autocast_enabled(self.device.type)
        with torch.cuda.device(self.device), torch.autocast(self.device.type, dtype, enabled, cache_enabled=False):
            graph = torch.cuda.CUDAGraph()
            stream = torch.cuda.Stream()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                # A warm-up pass lets the libraries initialize for this stream. It also finds any code that synchronizes
                # with the GPU, which would abort the recording halfway.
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
        """Raise an error unless the logits match those of ordinary decoding. This overwrites the cache."""
        expected = self._trial(lambda token: next_logits(self.model, token, self.cache))
        actual = self._trial(self)
        relative_errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
        error = relative_errors.max()

        # Reduced precision needs a looser tolerance.
        has_tf32 = self.device.type == "cuda" and torch.get_float32_matmul_precision() != "highest"
        has_int8 = any(isinstance(layer, _Int8Linear) for layer in self.model.modules())
        is_low_precision = torch.is_autocast_enabled(self.device.type) or has_tf32 or has_int8
        tolerance = 3e-2 if is_low_precision else 1e-4
        if not error <= tolerance:  # This also catches NaN.
            raise _WrongLogits(f"{error:.2%} off the plain ones")

    def _trial(self, step: Step) -> Tensor:  # (positions, rows * V)
        """Return the logits of `step` on random text, at three early positions and three later ones."""
        cache = self.cache
        length = min(cache.capacity, 128)
        random = torch.Generator().manual_seed(0)
        text = torch.randint(self.model.config.vocab_size, (len(self.token), length), generator=random).to(self.device)

        # Fill the cache with other text first, because in real use it holds stale entries beyond its length.
        cache.length = 0
        next_logits(self.model, text.flip(1), cache)
        cache.length = 0

        # Ordinary forward passes fill the gaps between the tested positions.
        positions = {1, 2, 3, length - 3, length - 2, length - 1} & set(range(1, length))
        results = []
        for position in sorted(positions):
            if cache.length < position:
                next_logits(self.model, text[:, cache.length : position], cache)
            logits = step(text[:, position, None])  # (rows, V)
            results.append(logits[:8].flatten().to(torch.float32, copy=True))
        return torch.stack(results)


class _WrongLogits(Exception):
    pass


def _note_fallback(what: str, error: Exception) -> None:
    reason = f"{type(error).__name__.lstrip('_')}: {error}".splitlines()[0][:200]
    note(f"decoding without {what}, which this model cannot use ({reason}). It is only slower.")


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def graphed_step(model: Transformer, cache: Cache, rows: int, compile: bool) -> Step | None:
    """Return the fastest step whose logits are right, or None to use ordinary decoding. This overwrites the cache."""
    # Both torch.compile and CUDA graphs need the model to work with fixed shapes.
    step = _FixedStep(model, cache, rows)
    try:
        step.check()
    except Exception as error:
        _note_fallback("fixed shapes", error)
        return None

    # Try each speed-up, and keep it only if the logits still match.
    if compile:
        with compiler_fallback(insist=True):
            try:
                step.forward = torch.compile(next_logits, dynamic=False)
                step.check()
            except _WrongLogits as error:
                _note_fallback("torch.compile", error)
                step.forward = next_logits
    if _has_graphs(step.device):
        try:
            step.record()
            step.check()
        except Exception as error:
            _note_fallback("a CUDA graph", error)
            step.recorded = None

    is_faster = step.recorded or step.forward is not next_logits  # Fixed shapes alone only add work.
    return step if is_faster else None
