"""LoRA against peft, and from --init_from to an export."""

import pytest
import torch
import transformers
from helpers import assert_same_run, column, randomised, run, saved, start_training, stories, train, write_jsonl

from extras.chat.template import encode_conversation
from extras.huggingface.architecture import Architecture
from extras.huggingface.weights import tensor_names
from parts.assembly import all_variants, build_model, import_variants
from parts.checkpoint import load_model, open_checkpoint
from variants.lora import merge

TUNING = {"variants": "lora", "lora_rank": 4, "block_size": 32, "dropout": 0.1}


def test_steps_equal_pefts(trained, tmp_path):
    import peft

    run("export.py", ckpt=trained, out=tmp_path)
    source = open_checkpoint(str(trained))
    settings = source["settings"] | {"variants": "lora", "lora_rank": 4, "lora_alpha": 12}
    ours = build_model(settings, source["model"], added="lora")
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), config)

    def adapters(kind):
        """Each of ours, with those of peft's that are stacked in it."""
        for name, their_names in tensor_names(Architecture.of(ours.config, is_gpt2=False)):
            if name.startswith("blocks") and "norm" not in name:
                names = [n.replace(".weight", f".lora_{kind.upper()}.default.weight") for n in their_names]
                parts = [theirs.base_model.model.get_parameter(n) for n in names]
                yield ours.get_parameter(name.replace(".weight", f".{kind}")), torch.cat(parts)

    for a, their_a in adapters("a"):
        assert a.std().item() == pytest.approx(their_a.std().item(), rel=0.25)
        a.data.copy_(their_a)
    trainable = [[p for p in model.parameters() if p.requires_grad] for model in (ours, theirs)]
    assert sum(map(torch.numel, trainable[0])) == sum(map(torch.numel, trainable[1]))
    # At a high rate these steps are chaotic, and rounding alone would part the two.
    optimizers = [torch.optim.SGD(parameters, lr=0.003) for parameters in trainable]
    tokens = torch.randint(330, (3, 32))
    for _ in range(3):  # A has no gradient until B has moved
        losses = [ours(tokens[:, :-1], tokens[:, 1:]).objective, theirs(tokens, labels=tokens).loss]
        torch.testing.assert_close(*losses)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    for adapter, their_adapter in [*adapters("a"), *adapters("b")]:
        torch.testing.assert_close(adapter, their_adapter)
    assert all(b.abs().max() > 1e-4 for b, _ in adapters("b"))
    assert all(p.grad is None for p in ours.parameters() if not p.requires_grad)
    merge(ours)
    torch.testing.assert_close(ours.logits(tokens), theirs.merge_and_unload()(tokens).logits, atol=1e-4, rtol=0)


def test_a_run_trains_only_adapters_resumes_and_exports_merged(trained, domains, tmp_path):
    train(domains, tmp_path / "run", init_from=trained, **TUNING)
    train(domains, tmp_path / "stopped", init_from=trained, stop_after=5, **TUNING)
    train(domains, tmp_path / "stopped", init_from=trained, **TUNING)
    assert_same_run(tmp_path / "run", tmp_path / "stopped")
    assert column(tmp_path / "run", "val_loss")[-1] < column(tmp_path / "run", "val_loss")[0]

    source, tuned = saved(trained, "best.pt")["model"], saved(tmp_path / "run")
    adapters = [tensor for name, tensor in tuned["model"].items() if name.endswith((".a", ".b", ".rows"))]
    frozen = {
        name.replace(".base.", "."): t
        for name, t in tuned["model"].items()
        if not name.endswith((".a", ".b", ".rows", ".ids"))
    }
    torch.testing.assert_close(frozen, source, rtol=0, atol=0)
    moments = [state["exp_avg"] for state in tuned["optimizer"]["state"].values()]
    assert sum(map(torch.numel, moments)) == sum(map(torch.numel, adapters))

    run("export.py", ckpt=tmp_path / "run", out=tmp_path / "hf")
    tokens = torch.randint(330, (2, 32))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(tokens).logits
    torch.testing.assert_close(exported, load_model(str(tmp_path / "run"))[0].logits(tokens), atol=1e-4, rtol=0)
    assert not torch.allclose(exported, load_model(str(trained))[0].logits(tokens), atol=0.01)
    greedy = {"temperature": 0, "max_new_tokens": 20}
    assert run("sample.py", ckpt=tmp_path / "run", **greedy).out == run("sample.py", ckpt=tmp_path / "hf", **greedy).out


@pytest.mark.parametrize("other", [name for name in all_variants() if name != "lora"])
def test_it_adapts_each_variant(other):
    settings = {
        "vocab_size": 64,
        "n_source": 2,
        "block_size": 16,
        "n_layer": 2,
        "n_head": 2,
        "n_embd": 32,
        "tie_embeddings": other < "l",
    }
    base, tokens = randomised(build_model(settings | {"variants": other})), torch.randint(64, (2, 16))
    assert import_variants(f"{other},lora")[-1].__name__.endswith("lora")
    model = build_model(
        settings | {"variants": f"{other},lora", "chat_tokens": [1, 2]}, base.state_dict(), added="lora"
    ).eval()
    torch.testing.assert_close(model.logits(tokens), base.logits(tokens))
    model.train()(tokens, tokens, torch.tensor([0, 1])).objective.backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    expected = randomised(model).logits(tokens)
    merge(model)
    torch.testing.assert_close(model.logits(tokens), expected, atol=1e-4, rtol=0)


def test_it_needs_a_trained_model(dataset, tmp_path):
    start_training(dataset, tmp_path, variants="lora").is_refused("--init_from")


@pytest.mark.slow
def test_it_learns_to_end_a_reply_with_a_token_that_the_base_never_saw(dataset, tmp_path):
    train(dataset, trained := tmp_path / "base", block_size=64, max_iters=80, eval_interval=0)
    records = [{"prompt": f"And {n}?", "completion": tale.split(".")[0] + "."} for n, tale in enumerate(stories(300))]
    run("prepare.py", input=write_jsonl(tmp_path / "a.jsonl", records), out_dir=tmp_path / "data", tokenizer=dataset)
    run("train.py", init_from=trained, dataset=tmp_path / "data", out_dir=tmp_path / "run", variants="lora", epochs=6)
    run("export.py", ckpt=tmp_path / "run", out=tmp_path / "hf")
    for name in ("run", "hf"):
        model, tokenizer = load_model(str(tmp_path / name))
        turns = [{"role": "user", "content": "And 7?"}, {"role": "assistant", "content": "A fox hid a red ball."}]
        ids = torch.from_numpy(encode_conversation(tokenizer, turns)[0]).long()
        assert model.logits(ids[None, :-1])[0, -1].softmax(0)[ids[-1]] > 0.8
