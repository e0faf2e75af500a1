"""Tiny random models of today's families, made by transformers: in, fine-tuned, and out again."""

import json
import shutil

import gguf
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from helpers import Process, column, randomised, run, stories
from llama_cpp_programs import llama_cpp, llama_cpp_greedy
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from parts.checkpoint import load_model
from parts.errors import UserError
from parts.generation import Generator

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 512}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "llama": {"head_dim": 16, "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
}


def save_tokenizer(folder, family, unused_ids):
    """A byte-level BPE that splits text as the family's does. All ids in use come after `unused_ids` others."""
    splitters = tokenizers.pre_tokenizers
    pattern = TikTokenConverter().pattern if family == "llama" else PRETOKENIZE_REGEX
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    words = splitters.Split(tokenizers.Regex(pattern), "isolated")
    bpe.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(add_prefix_space=False, use_regex=False)])
    bpe.decoder = tokenizers.decoders.ByteLevel()
    if family != "llama":
        bpe.normalizer = tokenizers.normalizers.NFC()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=360, initial_alphabet=splitters.ByteLevel.alphabet())
    bpe.train_from_iterator(stories(200), trainer)
    definition = json.loads(bpe.to_str())
    texts = [f"unused{index}" for index in range(unused_ids)] + sorted(definition["model"]["vocab"])
    definition["model"]["vocab"] = {text: index for index, text in enumerate(texts)}
    bpe = tokenizers.Tokenizer.from_str(json.dumps(definition))
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|end_of_message|>", "<|pad|>"])
    roles = {"eos_token": "<|im_end|>", "pad_token": "<|pad|>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, chat_template=TEMPLATE, **roles).save_pretrained(folder)
    return len(texts)


def save_model(folder, family, unused_ids=0):
    first = save_tokenizer(folder, family, unused_ids)  # of the special ids
    ids = {"vocab_size": first + 8, "bos_token_id": first, "eos_token_id": [first + 2, first + 3]}
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], **ids)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module", params=[pytest.param("qwen2", marks=pytest.mark.slow), "qwen3", "llama"])
def family(request, corpus, tmp_path_factory):
    """A folder with `source`, and `run`, which was tuned from it at a shorter context."""
    folder = tmp_path_factory.mktemp(request.param)
    save_model(folder / "source", request.param, unused_ids=66_000 if request.param == "qwen2" else 0)
    run("prepare.py", input=corpus, tokenizer=folder / "source", out_dir=folder / "data")
    settings = {"max_iters": 10, "block_size": 32, "batch_size": 2, "learning_rate": 0.02, "warmup_iters": 0}
    settings |= {"eval_interval": 5, "eval_iters": 1, "dtype": "float32"}
    run("train.py", init_from=folder / "source", dataset=folder / "data", out_dir=folder / "run", **settings)
    return folder


@torch.no_grad()
def test_in_tuned_and_out_to_hugging_face(family):
    source = transformers.AutoModelForCausalLM.from_pretrained(family / "source")
    tokens = torch.randint(source.config.vocab_size, (1, 100))
    imported = load_model(str(family / "source"))[0]
    torch.testing.assert_close(imported.logits(tokens), source(tokens).logits, atol=1e-4, rtol=0)
    assert column(family / "run", "val_loss")[-1] < column(family / "run", "val_loss")[0]

    run("export.py", ckpt=family / "run", out=family / "hf")
    exported = transformers.AutoModelForCausalLM.from_pretrained(family / "hf")
    tuned = load_model(str(family / "run"))[0]
    torch.testing.assert_close(exported(tokens[:, :32]).logits, tuned.logits(tokens[:, :32]), atol=1e-4, rtol=0)
    assert type(exported) is type(source) and exported.config.max_position_embeddings == 512
    assert exported.config.rope_parameters == source.config.rope_parameters
    assert set(exported.generation_config.eos_token_id) >= set(source.generation_config.eos_token_id)

    before, after = (transformers.AutoTokenizer.from_pretrained(family / name) for name in ("source", "hf"))
    assert (after.pad_token, after.eos_token, after.chat_template) == ("<|pad|>", "<|im_end|>", TEMPLATE)
    tokenizer = load_model(str(family / "run"))[1]
    assert after("A 12345").input_ids == [tokenizer.boundary_id, *tokenizer.encode("A 12345")]
    messages = [{"role": "user", "content": "Who hid 12345 apples?"}]
    assert after.apply_chat_template(messages)["input_ids"] == before.apply_chat_template(messages)["input_ids"]


@pytest.mark.slow
def test_out_to_llama_cpp(family):
    run("export.py", ckpt=family / "run", format="gguf", out=family / "tuned.gguf")
    fields, tokenizer = gguf.GGUFReader(family / "tuned.gguf").fields, load_model(str(family / "run"))[1]
    for key, name in {"eos": "<|im_end|>", "eot": "<|end_of_message|>", "padding": "<|pad|>"}.items():
        assert fields[f"tokenizer.ggml.{key}_token_id"].contents() == tokenizer.special_ids[name]
    assert fields["tokenizer.chat_template"].contents() == TEMPLATE
    assert [field.contents() for key, field in fields.items() if key.endswith("context_length")] == [512]
    text = "The wren's 12345 apples,\n\n  it'LL hide."
    ids = llama_cpp("llama-tokenize", family / "tuned.gguf", text, "--ids")
    assert json.loads(ids) == [tokenizer.boundary_id, *tokenizer.encode(text)]

    prompt = " ".join(stories(3))[:250] + " A fox"  # beyond the tuned context, so that RoPE turns far
    ours = run("sample.py", ckpt=family / "run", start=prompt, temperature=0, max_new_tokens=30).out
    assert llama_cpp_greedy(family / "tuned.gguf", prompt, 30) + "\n" == ours


@pytest.mark.parametrize("adds_boundary", [False, True])
def test_an_outside_model_is_prompted_everywhere_as_its_tokenizer_does(tmp_path, adds_boundary):
    save_model(source := tmp_path / "source", "qwen3")
    options = {"bos_token": "<|endoftext|>", "add_bos_token": adds_boundary}
    transformers.AutoTokenizer.from_pretrained(source, **options).save_pretrained(source)
    expected = transformers.AutoTokenizer.from_pretrained(source)("A fox").input_ids
    model, tokenizer = load_model(str(source))
    assert (expected[0] == tokenizer.boundary_id) == adds_boundary == tokenizer.begins_with_boundary
    run("export.py", ckpt=source, out=tmp_path / "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")("A fox").input_ids == expected
    assert load_model(str(tmp_path / "hf"))[1].begins_with_boundary == adds_boundary
    run("export.py", ckpt=source, format="gguf", out=tmp_path / "model.gguf")
    assert gguf.GGUFReader(tmp_path / "model.gguf").fields["tokenizer.ggml.add_bos_token"].contents() == adds_boundary
    generator = Generator(model, tokenizer)
    generator.ingest("A fox")
    assert generator.state()["tokens"].tolist() == [expected]


@torch.no_grad()
def test_an_adapter_is_refused_and_the_advice_works(tmp_path):
    import peft

    save_model(base := tmp_path / "base", "llama")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
    beside = shutil.copytree(base, tmp_path / "beside")
    for folder in (tmp_path / "alone", beside):
        adapted.save_pretrained(folder)
        with pytest.raises(UserError, match="PEFT adapter.*merge_and_unload"):
            load_model(str(folder))
    merged = peft.AutoPeftModelForCausalLM.from_pretrained(beside).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "merged")
    tokens = torch.randint(300, (1, 20))
    ours = load_model(str(tmp_path / "merged"))[0].logits(tokens)
    torch.testing.assert_close(ours, adapted(tokens).logits, atol=1e-4, rtol=0)


def test_a_tokenizer_with_more_ids_than_the_embedding_is_refused(tmp_path):
    model, tokenizer = save_model(tmp_path, "llama"), transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens([f"<new {index}>" for index in range(4)])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"has {len(tokenizer)} ids.*resize_token_embeddings"):
        load_model(str(tmp_path))
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(tmp_path)
    assert load_model(str(tmp_path))[0].config.vocab_size == len(tokenizer)


@torch.no_grad()
def test_every_stored_tensor_is_used_or_the_model_is_refused(tmp_path):
    source = save_model(tmp_path / "source", "llama")
    weights = safetensors.torch.load_file(tmp_path / "source" / "model.safetensors")
    config = json.loads((tmp_path / "source" / "config.json").read_text())
    shutil.copytree(tmp_path / "source", tmp_path / "changed")

    def load(weights, **changes):
        safetensors.torch.save_file(weights, tmp_path / "changed" / "model.safetensors")
        (tmp_path / "changed" / "config.json").write_text(json.dumps(config | changes))
        return load_model(str(tmp_path / "changed"))[0]

    tokens, query = torch.randint(300, (1, 20)), "model.layers.0.self_attn.q_proj"
    expected, embedding = source(tokens).logits, weights["model.embed_tokens.weight"]
    head_only = {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in weights.items()}
    torch.testing.assert_close(load(head_only).logits(tokens), expected, atol=1e-4, rtol=0)
    another_head = weights | {"lm_head.weight": 2 * embedding, "model.rotary_emb.inv_freq": torch.ones(8)}
    torch.testing.assert_close(load(another_head).logits(tokens), 2 * expected, atol=1e-4, rtol=0)

    for change, word in [
        ({f"{query}.weight": weights[f"{query}.weight"].to(torch.int8)}, "quantized"),
        ({f"{query}.weight": weights[f"{query}.weight"].to(torch.float8_e4m3fn)}, "quantized"),
        ({f"{query}.weight_scale": torch.ones(1)}, "q_proj.weight_scale"),
        ({f"{query}.bias": torch.ones(64)}, "q_proj.bias"),
    ]:
        with pytest.raises(UserError, match=word):
            load(weights | change)
    with pytest.raises(UserError, match="model.layers.1"):
        load(weights, num_hidden_layers=1)
    with pytest.raises(UserError, match="lacks model.layers.2"):
        load(weights, num_hidden_layers=3)
    (tmp_path / "changed" / "config.json").write_text(json.dumps(config | {"quantization_config": {"bits": 4}}))
    Process("sample.py", ckpt=tmp_path / "changed").is_refused("quantized")
