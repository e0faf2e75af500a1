"""A hybrid of attention and selective state-space layers in Mamba-2's form (Dao and Gu, arXiv 2405.21060).

    z, u, dt = W x;  v, B, C = SiLU(causal convolution of u);  dt = softplus(dt + bias), one for each head
    S_t = exp(-A dt_t) S_t-1 + dt_t v_t B_t^T        a (head width, ssm_state) matrix for each head
    y_t = out(RMSNorm((S_t C_t + D v_t) * SiLU(z_t)))

Within a chunk of tokens that is attention with decaying weights, so it takes a few matmuls, and only the state
passes between chunks. These blocks have no MLP. The others keep their attention, with `window`, and their MLP.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Amount, Context, Count, ModelConfig, Shape, Transformer, linear
from parts.recurrence import State, full_precision, recur

ORDER = 2  # after the variants that change attention and the MLP, since it replaces whole blocks
_CHUNK = 64


@dataclass
class Settings(ModelConfig):
    ssm_share: Shape[Amount] = 0.6  # ssm: the share of blocks that are state-space layers; the last never is
    ssm_state: Shape[Count] = 16  # ssm: numbers of state for each channel
    ssm_expand: Shape[Count] = 2  # ssm: its channels, as a multiple of n_embd
    ssm_conv: Shape[Count] = 4  # ssm: width of the convolution, in tokens

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ssm_share > 1 or min(self.ssm_state, self.ssm_expand, self.ssm_conv) < 1:
            raise ValueError("ssm_share must be at most 1, and ssm_state, ssm_expand and ssm_conv at least 1")


def _in_chunks(x: Tensor, dim: int, size: int) -> Tensor:
    """Dimension `dim`, which counts from the end, as (chunks, size), filled up with zeros."""
    return F.pad(x, (0, 0) * (-dim - 1) + (0, -x.size(dim) % size)).unflatten(dim, (-1, size))


def _decays(total: Tensor) -> Tensor:  # (..., Q) running sums of log decay -> (..., Q, Q)
    """[i, j] is what is left at step i of something added at step j."""
    position = torch.arange(total.size(-1), device=total.device)
    return (total[..., :, None] - total[..., None, :]).masked_fill(position[:, None] < position, -math.inf).exp()


def _carry(log_decay: Tensor, added: Tensor) -> Tensor:  # (..., L), (..., L, F) -> (..., L, F)
    """s_i = exp(log_decay_i) s_i-1 + added_i. A long run is itself cut into chunks, which keeps the cost linear."""
    length = log_decay.size(-1)
    if length <= _CHUNK:
        return _decays(log_decay.cumsum(-1)) @ added
    total = _in_chunks(log_decay, -1, _CHUNK).cumsum(-1)
    within = _decays(total) @ _in_chunks(added, -2, _CHUNK)
    entering = F.pad(_carry(total[..., -1], within[..., -1, :]), (0, 0, 1, -1))
    return (within + total.exp()[..., None] * entering[..., None, :]).flatten(-3, -2)[..., :length, :]


def selective_scan(state: Tensor, log_decay: Tensor, v: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """S_t C_t for each token, and the last S.

    state is (B, H, P, N), log_decay (B, H, T), v (B, H, T, P), and b and c are (B, T, N).
    """
    length, size = v.size(2), min(_CHUNK, v.size(2))
    total = _in_chunks(log_decay, -1, size).cumsum(-1)  # (B, H, chunks, Q)
    v, b, c = (_in_chunks(x, -2, size) for x in (v, b[:, None], c[:, None]))  # the heads share b and c
    within = (_decays(total) * (c @ b.mT)) @ v
    added = v.mT @ (b * (total[..., -1:] - total).exp()[..., None])  # to the state by each chunk: (B, H, chunks, P, N)
    steps = torch.cat([state[:, :, None], added], dim=2).flatten(3)
    states = _carry(F.pad(total[..., -1], (1, 0)), steps).unflatten(3, state.shape[2:])  # entering each chunk, and last
    y = within + (c * total.exp()[..., None]) @ states[:, :, :-1].mT
    return y.flatten(2, 3)[:, :, :length], states[:, :, -1]


class StateSpace(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.config, self.width = config, config.ssm_expand * config.n_embd
        self.heads = self.width // math.gcd(self.width, 64)
        self.channels = self.width + 2 * config.ssm_state  # of v, B and C
        self.project = linear(config.n_embd, self.width + self.channels + self.heads, config.init_std)
        self.conv = nn.Parameter(torch.empty(config.ssm_conv, self.channels))
        self.conv_bias = nn.Parameter(torch.empty(self.channels))
        self.dt_bias = nn.Parameter(torch.empty(self.heads))
        self.log_a = nn.Parameter(torch.empty(self.heads))
        self.skip = nn.Parameter(torch.empty(self.heads))  # D
        self.norm = nn.RMSNorm(self.width, config.norm_eps)
        self.out = linear(self.width, config.n_embd, config.out_std)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The paper's ranges, dt from 0.001 to 0.1 and A from 1 to 16: memories from one token to a thousand."""
        nn.init.normal_(self.conv, std=(3 * len(self.conv)) ** -0.5)
        nn.init.zeros_(self.conv_bias)
        nn.init.ones_(self.skip)
        spread = (torch.arange(self.heads) + 0.5) / self.heads
        self.dt_bias.copy_((0.001 * 100**spread).expm1().log())
        self.log_a.copy_((1 + 15 * spread).log())

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        z, u, dt = self.project(x).float().split([self.width, self.channels, self.heads], dim=-1)
        earlier_u = u.new_zeros(len(x), len(self.conv) - 1, self.channels)
        state = u.new_zeros(len(x), self.heads, self.width // self.heads, self.config.ssm_state)
        y = recur(ctx, self, self._scan, (earlier_u, state), u, dt)
        return self.out(self.norm(y * F.silu(z)))

    def _scan(self, before: State, u: Tensor, dt: Tensor) -> tuple[Tensor, State]:
        (earlier_u, state), length, size = before, u.size(1), self.config.ssm_state
        u = torch.cat([earlier_u, u], dim=1)
        mixed: Tensor = self.conv_bias
        for lag in range(len(self.conv)):
            mixed = torch.addcmul(mixed, u[:, lag : lag + length], self.conv[lag])
        v, b, c = F.silu(mixed).split([self.width, size, size], dim=-1)
        v, dt = v.unflatten(-1, (self.heads, -1)).transpose(1, 2), F.softplus(dt + self.dt_bias).mT
        with full_precision(u):  # a state in 16 bits would lose what each token adds
            y, state = selective_scan(state, -self.log_a.exp()[:, None] * dt, v * dt[..., None], b, c)
        y = torch.addcmul(y, v, self.skip[:, None, None])
        return y.transpose(1, 2).flatten(2), (u[:, length:], state)


class StateSpaceBlock(nn.Module):
    def __init__(self, config: Settings) -> None:
        super().__init__()
        self.norm, self.ssm = nn.RMSNorm(config.n_embd, config.norm_eps), StateSpace(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        return x + self.dropout(self.ssm(self.norm(x), ctx))


def apply(model: Transformer, config: Settings) -> None:
    layers = config.n_layer
    attending = max(1, layers - round(config.ssm_share * layers))
    if attending == layers:
        raise ValueError("the variant ssm would change no block: raise n_layer or ssm_share")
    for index in range(layers):
        if (index + 1) * attending // layers == index * attending // layers:  # spread evenly, ending with attention
            model.blocks[index] = StateSpaceBlock(config)
