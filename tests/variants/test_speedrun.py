"""variants/speedrun.py against its equations."""

import pytest
import torch
import torch.nn.functional as F
from helpers import randomised

from model import Context
from parts.assembly import build_model
from parts.errors import UserError
from train import Settings, build_optimizer

pytest.importorskip("variants.speedrun")
SHAPE = {"vocab_size": 67, "block_size": 40, "n_layer": 1, "n_head": 2, "n_embd": 32, "variants": "speedrun"}


def small(**settings):
    return randomised(build_model(SHAPE | {"shortlist": 16, "ngram_rows": 4096} | settings))


def test_a_token_has_its_clusters_probability_times_its_own_within_it():
    head, hidden = small(tie_embeddings=False).head, torch.randn(32)
    common = [65, 66, *range(14)]  # the last ids are single characters
    clusters = [list(range(first, first + 17)) for first in range(14, 65, 17)]
    first = (torch.cat([head.weight[common], head.clusters]) @ hidden).softmax(0)
    expected = torch.zeros(67)
    expected[common] = first[:16]
    for share, members in zip(first[16:], clusters, strict=True):
        expected[members] = share * (head.weight[members] @ hidden).softmax(0)
    torch.testing.assert_close(head(hidden).exp(), expected)


@pytest.mark.parametrize("term", ["z_loss", "logit_penalty"])
def test_terms_on_raw_logits_need_the_plain_head(term):
    with pytest.raises(UserError, match="--shortlist=0"):
        small(**{term: 0.1})
    tokens = torch.randint(67, (1, 40))
    assert small(**{term: 0.1}, shortlist=0)(tokens, tokens).terms[term] > 0.1


def test_each_half_of_the_ngram_embedding_depends_on_its_own_tokens():
    layer, tokens = small().before_blocks["ngrams"], torch.tensor([[5, 9, 3, 7]]).repeat(5, 1)
    tokens[range(4), range(4)] += 1
    last = layer(torch.zeros(5, 4, 32), Context(tokens))[:, -1]
    changed = (last[:4] != last[4]).view(4, 2, 16).any(-1)  # by the position that differs: bigram, trigram
    assert changed.tolist() == [[False, False], [False, True], [True, True], [True, True]]


def test_recall_embeds_what_followed_the_longest_and_latest_match():
    layer, tokens = small().before_blocks["recall"], torch.randint(5, (4, 40))
    expected, lengths = torch.zeros(4, 40, 32), set()
    for row, ids in enumerate(tokens.tolist()):
        for now in range(40):
            matches = [
                (n, then)
                for n in (1, 2, 3)
                for then in range(n - 1, now)
                if ids[then - n + 1 : then + 1] == ids[now - n + 1 : now + 1]
            ]
            length, then = max(matches, default=(0, 0))
            lengths.add(length)
            if length:
                expected[row, now] = layer.gains.view(3, 32)[length - 1] * layer.followers.weight[ids[then + 1]]
    assert lengths == {0, 1, 2, 3}
    torch.testing.assert_close(layer(torch.zeros(4, 40, 32), Context(tokens)), expected)


def test_copying_adds_the_heads_row_for_the_recalled_token_by_a_gate_for_each_length():
    model, x, tokens = small(), torch.randn(1, 5, 32), torch.tensor([[5, 9, 3, 5, 9]])
    layer, expected = model.after_blocks["copying"], x.clone()
    for place, length, follower in ((3, 1, 9), (4, 2, 3)):
        gate, state = layer.gates.view(3, 33)[length - 1], x[0, place]
        amount = gate[0] * state.square().mean().sqrt() + 0.1 * gate[1:] @ state
        expected[0, place] += amount * model.head.weight[follower]
    torch.testing.assert_close(layer(x, Context(tokens)), expected)


def test_attention_looks_back_and_adds_the_tokens_values():
    outer, x, tokens = small().blocks[0].attention, torch.randn(1, 40, 32), torch.randint(67, (1, 40))
    layer, mixed = outer.layer, x.clone()
    mixed[:, 1:] += outer.gate * x[:, :-1]
    q, k, v = (part.view(1, 40, 2, 16) for part in layer.qkv(mixed).chunk(3, -1))
    q, k, v = layer.rotary(q, slice(40)), layer.rotary(k, slice(40)), v + layer.values.weight[tokens].view_as(v)
    y = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)), is_causal=True)
    torch.testing.assert_close(outer(x, Context(tokens)), layer.out(y.transpose(1, 2).flatten(2)))


def test_the_tables_get_their_own_adam_options():
    model = small(tie_embeddings=False)
    groups = build_optimizer(model, Settings(optimizer="muon")).param_groups
    options = {weight: (group.get("lr_scale", 1), group["eps"]) for group in groups for weight in group["params"]}
    assert sum(len(group["params"]) for group in groups) == len(options) == len(list(model.parameters()))
    assert options[model.before_blocks["ngrams"].bigrams.weight] == (3, 1e-4)
    assert options[model.embedding.weight] == (3, 1e-8) and options[model.head.weight] == (1, 1e-8)
