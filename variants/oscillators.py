"""Kuramoto phase oscillators (Kuramoto, 1975), in rings of 4, 8, 16, ..., in place of the MLP.

    theta, omega = W x
    4 times: theta_i += 0.5 * (omega_i + Im(field_r * exp(-i theta_i))), for oscillator i of ring r
    field_r = K_r z_r, where z_r = the mean of exp(i theta) over ring r
    y = MLP([cos theta, sin theta])

Pulling toward the mean field equals pulling toward every other member, at a cost linear in their number.
The four switches have no published equations; these definitions are ours:

    rings         field_r += sum over s of A_rs z_s, with A learned from 0
    controllers   K_r *= 2 sigmoid(net_r(|z_r|)), where |z_r| is the ring's coherence
    specialists   each ring has a memory M, empty at the start of a row, and a share g = softmax(W_g x) of each token.
                  It is read, omega += W_o (g M q), and then written by the delta rule, M += g (v - M k) k^T.
                  `surprise` is the mean of (v - M k)^2.
    fractal_seed  theta += tanh(gate) * W_f angles(z_1 ... z_8), where z_n+1 = z_n^2 + c and c is fixed by the token id
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import AUTO, Context, Count, ModelConfig, Shape, Transformer, linear
from parts.recurrence import State, full_precision, recur

_EULER_STEPS, _STEP_SIZE = 4, 0.5
_MEMORY_WIDTH, _ORBIT_LENGTH = 16, 8


@dataclass
class Settings(ModelConfig):
    n_ring: Shape[Count] = AUTO  # oscillators: rings, each twice the last; follows n_embd (up to half of it)
    smallest_ring: Shape[Count] = 4  # oscillators: members of the first ring
    rings: Shape[bool] = False  # oscillators: learned coupling between rings
    controllers: Shape[bool] = False  # oscillators: each ring's coupling depends on its coherence
    specialists: Shape[bool] = False  # oscillators: per-ring memories, written at test time
    fractal_seed: Shape[bool] = False  # oscillators: starting phases from each token id's Mandelbrot orbit

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smallest_ring < 2:
            raise ValueError("smallest_ring must be at least 2")
        self.n_ring = self.n_ring or max(1, (self.n_embd // 2 // self.smallest_ring).bit_length())


def _orbit_angles(vocab_size: int) -> Tensor:  # (V, _ORBIT_LENGTH)
    ids = torch.arange(1, vocab_size + 1, dtype=torch.float64, device="cpu")
    c = torch.complex(ids * 0.7548776662 % 1 * 2.5 - 2, ids * 0.5698402910 % 1 * 2.5 - 1.25)  # evenly over the set
    orbit = [c]
    while len(orbit) < _ORBIT_LENGTH:
        z = orbit[-1] ** 2 + c
        orbit.append(z / (z.abs() / 2).clamp(min=1))  # an escaping orbit is held at radius 2
    return torch.stack(orbit, dim=1).angle().float()


class Memories(nn.Module):
    def __init__(self, config: Settings, oscillators: int) -> None:
        super().__init__()
        self.router = linear(config.n_embd, config.n_ring, config.init_std)
        self.qkv = linear(config.n_embd, config.n_ring * 3 * _MEMORY_WIDTH, config.init_std)
        self.out = linear(config.n_ring * _MEMORY_WIDTH, oscillators, config.init_std)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        share = self.router(x).float().softmax(-1)[..., None]  # (B, T, rings, 1)
        q, k, v = self.qkv(x).float().unflatten(-1, (share.size(2), -1)).chunk(3, dim=-1)
        empty = k.new_zeros(len(x), share.size(2), _MEMORY_WIDTH, _MEMORY_WIDTH)
        with full_precision(x):
            both = recur(ctx, self, _delta_rule, (empty,), F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, share)
        reads, errors = both
        ctx.report("surprise", errors.detach().square().mean())
        return self.out(reads.transpose(1, 2).flatten(2))


def _delta_rule(before: State, q: Tensor, k: Tensor, v: Tensor, share: Tensor) -> tuple[Tensor, State]:
    """Each token's read and its error, as (2, B, rings, T, width), and the memories after them."""
    (memory,), reads, errors = before, [], []
    chunks = (each.transpose(1, 2).split(64, dim=2) for each in (q, k, v, share))
    for queries, keys, values, g in zip(*chunks, strict=True):
        # Each error depends linearly on the earlier ones: a triangular system, in place of a loop over tokens.
        overlap = (keys @ keys.mT).tril(-1) * g.mT
        errors.append(torch.linalg.solve_triangular(overlap, values - keys @ memory, upper=False, unitriangular=True))
        writes = g * errors[-1]
        reads.append(g * (queries @ memory + (queries @ keys.mT).tril(-1) @ writes))
        memory = memory + keys.mT @ writes
    return torch.stack([torch.cat(reads, dim=2), torch.cat(errors, dim=2)]), (memory,)


class Oscillators(nn.Module):
    membership: Tensor
    orbits: Tensor

    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.config, n_ring, std = config, config.n_ring, config.init_std
        self.ring_of = [ring for ring in range(n_ring) for _ in range(config.smallest_ring << ring)]
        count = len(self.ring_of)
        self.register_buffer("membership", torch.empty(count, n_ring), persistent=False)
        self.phase_and_frequency = linear(config.n_embd, 2 * count, std)
        self.coupling = nn.Parameter(torch.empty(n_ring))
        self.readout = linear(2 * count, config.mlp_hidden, std)
        self.out = linear(config.mlp_hidden, config.n_embd, config.out_std)
        if config.rings:
            self.cross_coupling = nn.Parameter(torch.empty(n_ring * n_ring))  # flat, so it is not decayed
        if config.controllers:  # for each ring, four tanh units: their slopes, biases and output weights
            self.controller = nn.Parameter(torch.empty(3 * n_ring * 4))
        if config.specialists:
            self.memories = Memories(config, count)
        if config.fractal_seed:
            self.register_buffer("orbits", torch.empty(config.vocab_size, _ORBIT_LENGTH), persistent=False)
            self.seed = linear(_ORBIT_LENGTH, count, _ORBIT_LENGTH**-0.5)
            self.seed_gate = nn.Parameter(torch.empty(count))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.membership.copy_(torch.eye(self.config.n_ring)[self.ring_of])
        nn.init.ones_(self.coupling)
        if self.config.rings:
            nn.init.zeros_(self.cross_coupling)
        if self.config.controllers:
            nn.init.normal_(self.controller, std=0.5)
        if self.config.fractal_seed:
            self.orbits.copy_(_orbit_angles(self.config.vocab_size))
            nn.init.zeros_(self.seed_gate)

    def units(self, x: Tensor, ctx: Context) -> Tensor:
        phase, frequency = self.phase_and_frequency(x).float().chunk(2, dim=-1)  # (B, T, oscillators)
        if self.config.fractal_seed:
            phase = phase + self.seed_gate.tanh() * self.seed(self.orbits[ctx.tokens])
        if self.config.specialists:
            frequency = frequency + self.memories(x, ctx)
        with full_precision(x):
            for _ in range(_EULER_STEPS):
                phase = phase + _STEP_SIZE * (frequency + self.pull(phase))
        return F.silu(self.readout(torch.cat([phase.cos(), phase.sin()], dim=-1)))

    def pull(self, phase: Tensor) -> Tensor:
        cos, sin, averaging = phase.cos(), phase.sin(), self.membership / self.membership.sum(0)
        mean = torch.stack([cos @ averaging, sin @ averaging])  # (2, B, T, rings)
        coupling: Tensor = self.coupling
        if self.config.controllers:
            slope, bias, weight = self.controller.view(3, len(coupling), -1)
            coherence = (mean.square().sum(0) + 1e-8).sqrt()[..., None]
            coupling = coupling * 2 * ((slope * coherence + bias).tanh() * weight).sum(-1).sigmoid()
        field = coupling * mean
        if self.config.rings:
            field = field + mean @ self.cross_coupling.view(len(self.coupling), -1)
        field_cos, field_sin = field @ self.membership.T
        return field_sin * cos - field_cos * sin

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        return self.out(self.units(x, ctx))


def apply(model: Transformer, config: Settings) -> None:
    for block in model.blocks:
        block.mlp = Oscillators(config)
