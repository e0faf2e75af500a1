import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ROOT, randomised
from torch.utils.flop_counter import FlopCounterMode

from model import IGNORE, Cache, ModelConfig, Transformer, attend

SHAPES = [
    {},
    {"n_kv_head": 2, "tie_embeddings": False},
    {"window": 9, "n_kv_head": 1},
    {"qk_norm": True, "n_kv_head": 2},
]


def small(**settings):
    torch.manual_seed(0)
    return randomised(
        Transformer(ModelConfig(**{"vocab_size": 96, "block_size": 80, "n_layer": 2, "n_embd": 32} | settings))
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_logits_and_gradients_match_transformers(shape):
    from extras.huggingface.architecture import Architecture
    from extras.huggingface.weights import to_hf

    model, tokens = small(**shape), torch.randint(96, (2, 80))
    cfg = model.config
    family = "Qwen3" if cfg.qk_norm else "Mistral" if cfg.window else "Llama"
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": cfg.mlp_hidden, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": cfg.n_kv_head, "head_dim": 8, "rms_norm_eps": 1e-5}
    sizes |= {"tie_word_embeddings": cfg.tie_embeddings} | ({"sliding_window": cfg.window} if cfg.window else {})
    theirs = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**sizes))
    theirs.load_state_dict(
        to_hf(model.state_dict(), Architecture.of(cfg, is_gpt2=False)), strict=not cfg.tie_embeddings
    )
    expected = theirs(tokens, labels=tokens)
    torch.testing.assert_close(model.logits(tokens), expected.logits, atol=2e-5, rtol=0)
    output = model(tokens[:, :-1], tokens[:, 1:])
    (output.objective + expected.loss).backward()
    torch.testing.assert_close(output.loss, expected.loss.detach())
    torch.testing.assert_close(model.embedding.weight.grad, theirs.model.embed_tokens.weight.grad)


@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_cached_decoding_equals_uncached_and_nothing_sees_the_future(shape):
    model, tokens, cache = small(**shape), torch.randint(96, (2, 80)), Cache(80)
    pieces = [model.logits(piece, cache) for piece in tokens.split([30, 1, 1, 17, 1, 30], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model.logits(tokens), atol=2e-5, rtol=0)
    changed = torch.cat([tokens[:, :40], (tokens[:, 40:] + 1) % 96], dim=1)
    assert torch.equal(model.logits(changed)[:, :40], model.logits(tokens)[:, :40])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [400, 600])  # On a CPU in bfloat16, these get different kernels.
@pytest.mark.parametrize(("window", "past"), [(0, 0), (1, 0), (100, 0), (300, 0), (0, 37), (100, 200)])
def test_attention_equals_the_plain_masked_form(window, past, length, dtype):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, length, 8).to(dtype).requires_grad_() for heads in (4, 2, 2))
    visible = torch.ones(length, length).tril().triu(1 - (window or length)).bool()
    keys, values = (x.float().repeat_interleave(2, 1) for x in (k, v))
    plain = ((q.float() @ keys.mT / 8**0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ values)[:, :, past:]
    fast, upstream = attend(q[:, :, past:], k, v, window, 0.0).float(), torch.randn_like(plain)
    results = [[y, *torch.autograd.grad(y, (q, k, v), upstream)] for y in (fast, plain)]
    torch.testing.assert_close(*results, atol=1e-5 if dtype == torch.float32 else 0.08, rtol=0)


@pytest.mark.parametrize(("vocab_size", "z_loss", "penalty"), [(4096, 0, 0), (4099, 0.1, 0), (4104, 0.01, 0.2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_score_equals_plain_cross_entropy_and_its_penalties(vocab_size, z_loss, penalty, dtype):
    model = small(vocab_size=vocab_size, z_loss=z_loss, logit_penalty=penalty)
    hidden = torch.randn(3, 400, 32, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
        logits = model.head(hidden).float()
        targets = torch.where(torch.rand(3, 400) < 0.5, logits.argmax(-1), torch.randint(vocab_size, (3, 400)))
        targets[torch.rand(3, 400) < 0.3] = IGNORE
        output = model.score(hidden, targets)
    logits, kept = logits[targets != IGNORE], targets[targets != IGNORE]
    loss = F.cross_entropy(logits, kept)
    objective = loss + (z_loss * logits.logsumexp(-1) ** 2 + penalty * logits.max(-1).values ** 2 / 2).mean()
    accuracy = (logits.argmax(-1) == kept).float().mean()
    torch.testing.assert_close(output[:3], (objective, loss, accuracy))
    gradients = [torch.autograd.grad(3 * each, (hidden, model.head.weight)) for each in (output.objective, objective)]
    torch.testing.assert_close(*gradients, atol=1e-6 if dtype == torch.float32 else 3e-3, rtol=1e-4)


def test_a_batch_with_no_targets_gives_zero_not_nan():
    model, tokens = small(), torch.randint(96, (2, 8))
    output = model(tokens, torch.full_like(tokens, IGNORE))
    output.objective.backward()
    assert output.loss == 0 and not model.embedding.weight.grad.any()


def test_activation_checkpointing_changes_no_gradient():
    gradients = []
    for recompute in (False, True):
        model = small(dropout=0.2, activation_checkpointing=recompute).train()
        tokens = torch.randint(96, (2, 20))
        model(tokens, tokens).objective.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_no_tensor_is_made_on_the_wrong_device(shape):
    model, tokens = (
        small(z_loss=0.1, logit_penalty=0.1, **shape).to("meta"),
        torch.zeros(2, 20, dtype=torch.long, device="meta"),
    )
    model(tokens, tokens).objective.backward()
    cache = Cache(80)
    assert all(model.logits(piece, cache).is_meta for piece in (tokens, tokens, tokens[:, :1]))
    assert all(weight.grad.is_meta for weight in model.parameters())


def test_model_py_loads_and_generates_on_its_own(trained, tmp_path):
    (tmp_path / "model.py").write_bytes((ROOT / "model.py").read_bytes())
    code = f"import model, torch; net = model.Transformer.load({str(trained / 'best.pt')!r})\n"
    code += "print(net.generate(torch.tensor([[1]]), 40, 0).tolist())"
    output = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert output.stdout.strip() == str(
        Transformer.load(trained / "best.pt").generate(torch.tensor([[1]]), 40, 0).tolist()
    )


def test_losses_for_each_token_and_logits_without_targets():
    model, tokens = small(), torch.randint(96, (2, 9))
    targets = tokens.roll(-1, 1).index_fill(1, torch.tensor([0, 8]), IGNORE)
    expected = F.cross_entropy(model(tokens).mT, targets, reduction="none")
    torch.testing.assert_close(model(tokens, targets, reduction="none").loss, expected)
    torch.testing.assert_close(model(tokens, targets).loss, expected.sum().detach() / 14)


def test_a_windows_cost_is_linear_in_the_context():
    def flops(length):
        q = torch.zeros(1, 1, length, 8, device="meta")
        with FlopCounterMode(display=False) as counter:
            attend(q, q, q, 128, 0.0)
        return counter.get_total_flops()

    assert 3.9 < flops(16384) / flops(4096) < 4.1


def test_the_probe_is_taken_in_full_float32_whatever_is_switched_on():
    model, matmul, seen = small(), torch.backends.cuda.matmul, []
    stored, before = model.probe(), matmul.fp32_precision
    model.register_forward_hook(lambda *_: seen.append(matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with torch.autocast("cpu", torch.bfloat16):
        answer = model.probe()
    after, matmul.fp32_precision = matmul.fp32_precision, before
    assert torch.equal(answer, stored) and (seen, after) == (["ieee"], "tf32")


def test_the_probe_sees_an_edit_that_acts_only_late_in_a_row_but_not_one_tipped_token():
    stored = small().probe()
    assert not small(window=32).answers_probe(stored)
    stored[5] += 1
    assert small().answers_probe(stored)
