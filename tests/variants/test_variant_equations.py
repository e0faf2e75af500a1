"""Each shipped variant against its equations, written out the slow way. A deleted variant's tests are skipped."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import Process, assert_close_runs, column, randomised, saved, start_training, train
from torch.utils.flop_counter import FlopCounterMode

from extras.huggingface.architecture import Architecture
from extras.huggingface.weights import flip_gpt2_matrices, to_hf
from model import MLP, Cache, Context
from parts.assembly import build_model

TOKENS = torch.arange(140).view(2, 70) * 7 % 64
STATES = torch.randn(2, 70, 32, generator=torch.Generator().manual_seed(0))


def small(name, **settings):
    pytest.importorskip(f"variants.{name}")
    shape = {"vocab_size": 64, "block_size": 70, "n_layer": 1, "n_head": 2, "n_embd": 32}
    return randomised(build_model(shape | {"variants": name} | settings))


def test_classic_is_gpt2():
    model = small("classic", n_layer=2)
    theirs = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=64, n_positions=70, n_embd=32, n_layer=2, n_head=2)
    )
    theirs.load_state_dict(
        flip_gpt2_matrices(to_hf(model.state_dict(), Architecture.of(model.config, is_gpt2=True))), strict=False
    )
    torch.testing.assert_close(model.logits(TOKENS), theirs.eval()(TOKENS).logits, atol=1e-5, rtol=0)


def test_latent_is_deepseeks_attention_and_caches_only_the_latent():
    model = small("latent", d_latent=12, d_rope=8, d_query_latent=10, norm_eps=1e-6)
    ranks = {"kv_lora_rank": 12, "q_lora_rank": 10, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    sizes = {
        "vocab_size": 64,
        "hidden_size": 32,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    theirs = transformers.DeepseekV3Model(
        transformers.DeepseekV3Config(**ranks, **sizes, num_hidden_layers=1, rope_interleave=False)
    )
    attention, ours = theirs.layers[0].self_attn, model.blocks[0].attention
    names = {"q_a_proj": "query_down", "q_a_layernorm": "query_norm", "q_b_proj": "query", "o_proj": "out"}
    names |= {"kv_a_proj_with_mqa": "down", "kv_a_layernorm": "latent_norm", "kv_b_proj": "up"}
    attention.load_state_dict({f"{name}.weight": getattr(ours, our_name).weight for name, our_name in names.items()})
    expected = attention(STATES, theirs.rotary_emb(STATES, torch.arange(70)[None]), None)[0]
    cache = Cache(70)
    torch.testing.assert_close(ours(STATES, Context(TOKENS, cache=cache)), expected, atol=1e-5, rtol=0)
    assert sum(buffer.numel() for buffer in cache.buffers.values()) == 2 * 70 * (12 + 8)


def test_moe_equals_the_dense_sum_but_runs_each_token_twice_only():
    moe, ctx, rows = small("moe").blocks[0].mlp, Context(TOKENS, TOKENS), []
    probs = moe.router(STATES).softmax(-1)
    gates = 2 * F.normalize(probs * (probs >= probs.topk(2).values[..., 1:]), p=1, dim=-1)
    dense = moe.shared(STATES, ctx) + sum(gates[..., [i]] * expert(STATES, ctx) for i, expert in enumerate(moe.experts))
    for expert in moe.experts:
        expert.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    torch.testing.assert_close(moe(STATES, ctx), dense)
    assert sum(rows) == 2 * 140 and [ctx.terms[f"moe_load/{i}"][1][0] * 280 for i in range(6)] == pytest.approx(rows)


def test_grouped_matmuls_equal_the_experts_in_turn_and_step_aside_for_an_edited_expert():
    moe, results = small("moe", moe_experts=40).blocks[0].mlp.train(), []
    for grouped in (True, False):
        with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profile:
            y = moe(STATES[:, :8], Context(TOKENS[:, :8]))  # so few tokens leave some experts idle
        assert any("grouped_mm" in event.name for event in profile.events()) == grouped
        results.append([y, *torch.autograd.grad(y.square().mean(), list(moe.parameters()))])
        moe.experts[7].__class__ = type("Edited", (MLP,), {})
    torch.testing.assert_close(*results, atol=1e-3, rtol=0.02)


def test_idle_experts_hang_no_rank_and_settings_need_their_variant(dataset, tmp_path):
    small("moe")
    start_training(dataset, tmp_path, moe_experts=40).is_refused("--variants=moe")
    train(dataset, tmp_path, ranks=2, variants="moe", moe_experts=40, moe_top_k=1, block_size=4, batch_size=2)
    assert len(column(tmp_path, "moe_load/39")) == 12 and 0 in column(tmp_path, "moe_load/39")


def test_mtp_and_jepa_add_their_weighted_terms():
    small("jepa")
    model, tokens, targets = small("mtp", variants="jepa,mtp", mtp_depth=2), TOKENS[:, :-1], TOKENS[:, 1:]
    output, hidden = model(tokens, targets), model.hidden_states(Context(tokens))
    first = model.extra_losses["mtp"].heads[0](hidden[:, :-1], model.embedding(TOKENS[:, 1:-1]))
    torch.testing.assert_close(output.terms["mtp_1"], F.cross_entropy(model.head(first).mT, TOKENS[:, 2:]))
    cosine = F.cosine_similarity(model.extra_losses["jepa"].net(hidden[:, :-4]), hidden[:, 4:], dim=-1)
    torch.testing.assert_close(output.terms["jepa"], 1 - cosine.mean())
    extra = 0.15 * (output.terms["mtp_1"] + output.terms["mtp_2"]) + 0.1 * output.terms["jepa"]
    torch.testing.assert_close(output.objective, output.loss + extra)
    assert model(tokens * 0, targets).terms["jepa_variance"] < 1e-6 < 0.3 < output.terms["jepa_variance"]


def test_hrm_starts_as_the_identity():
    layer = small("hrm").after_blocks["hrm"]
    assert not torch.equal(layer(STATES, None), STATES)
    assert torch.equal(build_model({"variants": "hrm", "n_embd": 32}).after_blocks["hrm"](STATES, None), STATES)


def test_the_mean_field_equals_kuramotos_pairwise_sum():
    layer = small("oscillators").blocks[0].mlp
    phase, expected = STATES[0, 0, :28], []
    for coupling, ring in zip(layer.coupling, phase.split([4, 8, 16]), strict=True):
        expected.append(coupling * (ring[None] - ring[:, None]).sin().mean(1))
    torch.testing.assert_close(layer.pull(phase), torch.cat(expected))
    assert (
        build_model({"variants": "oscillators", "n_embd": 768, "n_layer": 1}).blocks[0].mlp.membership.sum(0)[-1] == 256
    )


def test_the_specialists_follow_the_delta_rule_token_by_token():
    layer, ctx = small("oscillators", specialists=True).blocks[0].mlp.memories, Context(TOKENS[:1])
    memory, reads, errors = torch.zeros(3, 16, 16), [], []
    for x in STATES[0]:
        share, (q, k, v) = layer.router(x).softmax(0)[:, None, None], layer.qkv(x).view(3, 48, 1).chunk(3, dim=1)
        q, k = F.normalize(q, dim=1), F.normalize(k, dim=1)
        reads.append((share * memory @ q).flatten())
        errors.append(v - memory @ k)
        memory = memory + share * errors[-1] @ k.mT
    torch.testing.assert_close(layer(STATES[:1], ctx)[0], layer.out(torch.stack(reads)))
    torch.testing.assert_close(ctx.terms["surprise"][1][0], torch.stack(errors).square().mean())


def test_domain_learns_the_domain_and_needs_several(dataset, domains, tmp_path):
    small("domain", n_source=2)
    start_training(dataset, tmp_path, variants="domain").is_refused("--domain_field")
    train(domains, tmp_path, variants="domain", max_iters=60, eval_interval=0)
    assert sum(column(tmp_path, "domain_accuracy")[-10:]) > 7


def test_the_state_space_layer_is_transformers_mamba_2():
    ours = small("ssm", n_layer=2, n_embd=64).blocks[0].ssm
    sizes = {"hidden_size": 64, "num_heads": 2, "head_dim": 64, "state_size": 16, "n_groups": 1, "chunk_size": 16}
    theirs = transformers.Mamba2Model(transformers.Mamba2Config(**sizes, num_hidden_layers=1, vocab_size=8))
    weights = {
        "in_proj.weight": ours.project.weight,
        "out_proj.weight": ours.out.weight,
        "norm.weight": ours.norm.weight,
    }
    weights |= {"conv1d.weight": ours.conv.T[:, None], "conv1d.bias": ours.conv_bias, "dt_bias": ours.dt_bias}
    (mixer := theirs.layers[0].mixer).load_state_dict(weights | {"A_log": ours.log_a, "D": ours.skip})
    x = STATES.repeat(1, 1, 2).requires_grad_()
    results = [(y, torch.autograd.grad(y.square().mean(), x)) for y in (ours(x, Context(TOKENS)), mixer(x))]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("length", [1, 64, 150, 64 * 70 + 3])
def test_the_chunked_scan_is_the_recurrence_token_by_token(length):
    scan = pytest.importorskip("variants.ssm").selective_scan
    torch.manual_seed(0)
    state, v, (b, c) = torch.randn(1, 3, 4, 5), torch.randn(1, 3, length, 4), torch.randn(2, 1, length, 5)
    log_decay = -torch.rand(1, 3, length) * torch.tensor([1e-4, 0.05, 9])[:, None]
    found, outputs = scan(state, log_decay, v, b, c), []
    for t in range(length):
        state = log_decay[..., t, None, None].exp() * state + v[:, :, t, :, None] * b[0, t]
        outputs.append(state @ c[0, t])
    torch.testing.assert_close(found, (torch.stack(outputs, dim=2), state), atol=2e-3, rtol=1e-3)


def test_the_scans_work_is_linear_in_the_context():
    scan, counts = pytest.importorskip("variants.ssm").selective_scan, []
    for length in (2**14, 2**18):
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            scan(
                torch.empty(1, 1, 64, 16),
                torch.empty(1, 1, length),
                torch.empty(1, 1, length, 64),
                *torch.empty(2, 1, length, 16),
            )
        counts.append(counter.get_total_flops() / length)
    assert counts[1] <= counts[0]


def test_state_space_blocks_are_spread_evenly_and_attention_is_last():
    layout = "".join("s" if hasattr(block, "ssm") else "a" for block in small("ssm", n_layer=10).blocks)
    assert layout == "ssasassasa"


@pytest.mark.parametrize("settings", [{"variants": "ssm"}, {"variants": "oscillators", "specialists": True}], ids=str)
@torch.no_grad()
def test_a_recurrent_state_does_not_grow_with_the_text(settings):
    model, sizes = small(settings["variants"], n_layer=2, **settings), []
    for capacity in (10, 70):
        cache = Cache(capacity)
        for token in TOKENS[:, :capacity].split(1, dim=1):
            model.logits(token, cache)
        sizes.append(sum(part.numel() for kept in cache.states.values() for part in kept.state))
        assert {name for _, name in cache.buffers} == {"k", "v"}
    assert sizes[0] == sizes[1] > 0


@pytest.mark.slow
def test_the_hybrid_preset_gives_its_size_and_trains_sharded_when_tiny(domains, tmp_path):
    small("ssm", n_layer=2)
    process = Process(
        "train.py", "config/hybrid_7B.py", "--dry_run", dataset=domains, block_size=64, device="cpu"
    ).wait()
    attending = 4 * 4096**2 + 3 * 4096 * 16384 + 2 * 4096 + 3 * (4096 + 16384)
    scanning = 4096 * (2 * 8192 + 32 + 128) + 5 * (8192 + 32) + 3 * 128 + 8192 + 8192 * 4096 + 4096
    assert f"{13 * attending + 19 * scanning + 331 * 4096:,} parameters" in process.out and "each of 8" in process.out
    tiny = {
        "n_layer": 3,
        "mlp_hidden": 64,
        "window": 8,
        "batch_size": 2,
        "gradient_accumulation_steps": 3,
        "max_iters": 10,
    }
    train(domains, tmp_path / "plain", "config/hybrid_7B.py", **tiny)
    train(domains, tmp_path / "sharded", "config/hybrid_7B.py", **tiny, ranks=2)
    assert_close_runs(tmp_path / "plain", tmp_path / "sharded")
    assert "shards" in saved(tmp_path / "sharded") and column(tmp_path / "sharded", "stage")[-1] == 3
