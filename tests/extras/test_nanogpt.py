"""nanoGPT's settings and checkpoints, and llama2.c's checkpoints. The files are made here, in their layouts."""

import pickle
import runpy
import shutil

import pytest
import torch
import transformers
from helpers import ROOT, Process, column, randomised, run, saved, start_training, train

from parts.assembly import build_model
from parts.checkpoint import load_model
from parts.errors import UserError

OFFLINE = {"HF_HUB_OFFLINE": "1"}  # a download would end in another message
SMALL = {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 16}


def config_file(folder, **settings):
    (folder / "config.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    return folder / "config.py"


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"init_from": "gpt2-xl", "eval_only": True}, ["evaluate.py --ckpt=gpt2-xl --dataset=openwebtext"]),
        ({"wandb_project": "owt", "wandb_run_name": "gpt2-124M", "block_size": 1024}, ["config/124M.py"]),
        ({"init_from": "gpt2-xl", "decay_lr": False, "dataset": "absent"}, ["data/absent", "--schedule=constant"]),
        (SMALL | {"always_save_checkpoint": False}, ["--variants=classic", "best.pt"]),
        ({"bias": False, "backend": "gloo", "decay_lr": True}, ["bias", "--device", "cosine", "config/124M.py"]),
    ],
)
def test_settings_that_would_mean_something_else_get_one_message(tmp_path, settings, words):
    Process("train.py", config_file(tmp_path, **settings), cwd=tmp_path, env=OFFLINE).is_refused(*words)
    assert not (tmp_path / "out").exists()


def test_settings_that_have_an_equivalent_are_carried_out(trained, dataset, tmp_path):
    config = config_file(tmp_path, always_save_checkpoint=False, decay_lr=False, backend="gloo", eval_only=False)
    train(dataset, tmp_path / "tuned", config, init_from=trained, max_iters=3)
    assert column(tmp_path / "tuned", "lr") == [0.01] * 3
    train(dataset, tmp_path / "new", config, variants="classic", max_iters=1)
    assert saved(tmp_path / "new")["settings"]["variants"] == "classic"
    start_training(dataset, tmp_path / "flag", "--decay_lr=False").is_refused("--schedule=constant")


def test_the_124M_preset_is_gpt2():
    settings = runpy.run_path(str(ROOT / "config" / "124M.py")) | {"vocab_size": 50257}
    with torch.device("meta"):
        ours, theirs = build_model(settings), transformers.GPT2LMHeadModel(transformers.GPT2Config())
    assert sum(map(torch.numel, ours.parameters())) == theirs.num_parameters()


def save_checkpoint(folder, weights, model_args, **config):
    folder.mkdir(exist_ok=True)
    compiled = {f"_orig_mod.{name}": tensor for name, tensor in weights.items()}
    torch.save({"model": compiled, "model_args": model_args, "iter_num": 7, "config": config}, folder / "ckpt.pt")


@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_a_nanogpt_checkpoint(tmp_path, bias):
    """Its model is GPT-2 with the exact GELU and ordinary linear layers."""
    letters = dict(enumerate("\n abcdefghijklmnopqrstuvwxyz"))
    sizes = {"vocab_size": len(letters), "n_layer": 2, "n_head": 4, "n_embd": 32}
    config = transformers.GPT2Config(**sizes, n_positions=80, activation_function="gelu")
    theirs, weights = randomised(transformers.GPT2LMHeadModel(config)), {}
    for name, tensor in theirs.state_dict().items():
        if name.endswith("bias") and not bias:
            tensor.zero_()
        else:
            weights[name] = tensor.T if ".h." in name and tensor.dim() == 2 else tensor
    save_checkpoint(tmp_path / "out", weights, sizes | {"block_size": 80, "bias": bias}, dataset="letters")
    with pytest.raises(UserError, match="data/letters/meta.pkl"):
        load_model(str(tmp_path / "out"))
    (tmp_path / "data" / "letters").mkdir(parents=True)
    (tmp_path / "data" / "letters" / "meta.pkl").write_bytes(pickle.dumps({"itos": letters}))

    (model, tokenizer), tokens = load_model(str(tmp_path / "out")), torch.randint(len(letters), (2, 80))
    torch.testing.assert_close(model.logits(tokens), theirs(tokens).logits, atol=2e-5, rtol=0)
    assert tokenizer.encode("a b").tolist() == [2, 1, 3]
    run("export.py", ckpt=tmp_path / "out" / "ckpt.pt", out=tmp_path / "hf")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(exported(tokens).logits, theirs(tokens).logits, atol=2e-5, rtol=0)


@torch.no_grad()
def test_a_llama2c_checkpoint(dataset, tmp_path):
    """Its model is Llama with Meta's names, and with the rows of a head in pairs that RoPE turns together."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=330, **sizes, num_hidden_layers=2, tie_word_embeddings=True, rms_norm_eps=1e-5
    )
    theirs = randomised(transformers.LlamaForCausalLM(config))
    embedding, pairs = theirs.lm_head.weight, [0, 4, 1, 5, 2, 6, 3, 7]
    weights = {"tok_embeddings.weight": embedding, "output.weight": embedding, "norm.weight": theirs.model.norm.weight}
    for index, layer in enumerate(theirs.model.layers):
        parts = {
            "attention.wq": layer.self_attn.q_proj.weight.view(4, 8, 32)[:, pairs].flatten(0, 1),
            "attention.wk": layer.self_attn.k_proj.weight.view(2, 8, 32)[:, pairs].flatten(0, 1),
            "attention.wv": layer.self_attn.v_proj.weight,
            "attention.wo": layer.self_attn.o_proj.weight,
            "feed_forward.w1": layer.mlp.gate_proj.weight,
            "feed_forward.w2": layer.mlp.down_proj.weight,
            "feed_forward.w3": layer.mlp.up_proj.weight,
            "attention_norm": layer.input_layernorm.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
        }
        weights |= {f"layers.{index}.{name}.weight": tensor for name, tensor in parts.items()}
    args = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 330, "max_seq_len": 80}
    save_checkpoint(tmp_path / "out", weights, args)
    (tmp_path / "data").mkdir()
    shutil.copy(dataset / "tokenizer.model", tmp_path / "data" / "tok330.model")

    tokens, file = torch.randint(330, (2, 80)), tmp_path / "out" / "ckpt.pt"
    torch.testing.assert_close(load_model(str(file))[0].logits(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    run("train.py", init_from=file, dataset=dataset, out_dir=tmp_path / "tuned", max_iters=1, eval_iters=1)
    save_checkpoint(tmp_path / "out", weights | {"layers.0.gain": torch.ones(1)}, args)
    with pytest.raises(UserError, match="no place for.*gain"):
        load_model(str(file))
