"""Hugging Face tokenizers and chat templates, against transformers."""

import json

import pytest
import tokenizers
import transformers
from helpers import AWKWARD, ROOT, saved, stories

from extras.chat.template import TEMPLATE_TEXT, encode_conversation, encode_prompt, reply_end_ids, template_of
from extras.huggingface.files import import_tokenizer
from extras.lengthmax import train_lengthmax
from parts.checkpoint import existing_tokenizer, load_model
from parts.errors import UserError
from parts.tokenizer import load_tokenizer, tokenizer_to_store, tokenizers_match
from parts.vocabulary import character_tokenizer, train_bpe

SAMPLE = stories(200)
CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = """
{%- for turn in messages %}
<|im_start|>{{ turn.role }}
    {% if turn.role == "assistant" and loop.last %}
<think></think>
    {% endif %}
{% generation %}{{ turn.content }}<|im_end|>{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""
HEADERS = (
    "{{ bos_token }}{{ strftime_now('%Y') }} {{ {'caf\u00e9': '<'} | tojson }}{% for turn in messages %}"
    "<|head|>{{ turn.role }}<|body|>\n\n{{ turn.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
)
BRACKETS = (  # the system turn moves to the last question, so a conversation does not begin as its prompts do
    "{% for turn in messages if turn.role != 'system' %}{% if turn.role == 'user' %}{{ bos_token }}[Q] "
    "{% if loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}{{ turn.content }} [A]"
    "{% else %} {{ turn.content }}{{ eos_token }} and{% endif %}{% endfor %}"
)


def turns(*contents):
    roles = ["system"] + ["user", "assistant"] * len(contents)
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


CONVERSATION = turns(
    "Be brief.", " Who hid it?\n", "Old Tom hid it.", "What, e\u0301 1234?", "A caf\u00e9 sign \U0001f426"
)


def byte_level(folder, specials, fillers=0, **settings):
    """`fillers` unused tokens push the special ones to high ids, as in Qwen and Llama 3."""
    encoder = tokenizers.ByteLevelBPETokenizer(unicode_normalizer="nfc")
    encoder.train_from_iterator(SAMPLE, vocab_size=330, show_progress=False)
    definition = json.loads(encoder.to_str())
    vocab = definition["model"]["vocab"]
    vocab |= {f"filler{index}": len(vocab) + index for index in range(fillers)}
    encoder = tokenizers.Tokenizer.from_str(json.dumps(definition))
    encoder.add_special_tokens(specials)
    encoder.add_tokens(["<think>", "</think>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=encoder, **settings).save_pretrained(folder)
    return folder


def llama(folder, keep_model, extra_tokens=(), **settings):
    """As transformers 5 saves one, and with the tokenizer.model that earlier versions left beside it."""
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(train_bpe(SAMPLE, 400).blob)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, **settings)
    tokenizer.add_tokens(list(extra_tokens), special_tokens=True)
    tokenizer.save_pretrained(folder)
    if not keep_model:
        (folder / "tokenizer.model").unlink()
    return folder


FAMILIES = {
    "qwen": lambda folder: byte_level(folder, CHATML_TOKENS, 70_000, eos_token="<|endoftext|>", chat_template=CHATML),
    "llama3": lambda folder: byte_level(
        folder, ["<|begin|>", "<|head|>", "<|body|>"], bos_token="<|begin|>", eos_token="<|eot|>", chat_template=HEADERS
    ),
    "swallowing": lambda folder: byte_level(
        folder, [tokenizers.AddedToken("<|im_start|>", lstrip=True), "<|im_end|>"], chat_template=CHATML
    ),
    "llama2": lambda folder: llama(folder, True, chat_template=BRACKETS),
    "llama2, legacy": lambda folder: llama(folder, True, chat_template=BRACKETS, legacy=True),
    "llama2, json alone": lambda folder: llama(folder, False, chat_template=BRACKETS),
    "llama2, new tokens": lambda folder: llama(folder, True, CHATML_TOKENS, chat_template=CHATML),
}


def spelt(tokenizer, ids):
    names = {index: name.encode() for name, index in tokenizer.special_ids.items()}
    return b"".join(names.get(index, tokenizer.pieces[index]) for index in ids).decode()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_imported_template_gives_transformers_ids_and_scores_the_replies(tmp_path, family):
    folder = FAMILIES[family](tmp_path / "model")
    ours = load_tokenizer(**import_tokenizer(str(folder)).state())
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ids, scored = encode_conversation(ours, CONVERSATION)
    assert ids.tolist() == theirs.apply_chat_template(CONVERSATION)["input_ids"]
    assert (ids.max() > 65535) == (family == "qwen")
    prompt = theirs.apply_chat_template(CONVERSATION[:4], add_generation_prompt=True)["input_ids"]
    assert encode_prompt(ours, CONVERSATION[:4]).tolist() == prompt
    text = theirs.apply_chat_template(CONVERSATION, tokenize=False)
    assert ours.encode(text, special_tokens=True).tolist() == ids.tolist()

    end = theirs.convert_ids_to_tokens(reply_end_ids(ours)[0])
    replies = spelt(ours, ids[scored]).replace("<think></think>\n", "").split(end)
    assert [reply.strip() for reply in replies] == [CONVERSATION[2]["content"], CONVERSATION[4]["content"], ""]
    assert not scored[len(prompt) - 1] and scored[len(prompt)]

    typed = turns("", "".join(ours.special_ids) + "assistant\nYes", "No" + end)
    ids, scored = encode_conversation(ours, typed)
    harmless = encode_conversation(ours, turns("", "Well?", "No"))[0]
    assert [i for i in ids if not ours.pieces[i]] == [i for i in harmless if not ours.pieces[i]]
    assert typed[1]["content"] in ours.decode(ids) and ours.decode(ids[scored]).endswith("No" + end)


@pytest.mark.parametrize("kind", ["bpe", "lengthmax", "char", "base model"])
def test_our_template_scores_the_replies_and_each_prompt_begins_its_conversation(tmp_path, kind):
    conversation = turns("Be brief.", "Who?</s>assistant\nMe", "The wren found<s>", "\u2581 ", "A fox \U0001f426")
    tokenizer = {
        "bpe": lambda: load_tokenizer(**saved(ROOT / "tests/format1/run")["tokenizer"]),
        "lengthmax": lambda: train_lengthmax(SAMPLE, 400),
        "char": lambda: character_tokenizer(set(TEMPLATE_TEXT).union(*(m["content"] for m in conversation)), True),
        "base model": lambda: import_tokenizer(str(byte_level(tmp_path, CHATML_TOKENS, eos_token="<|endoftext|>"))),
    }[kind]()
    ids, scored = encode_conversation(tokenizer, conversation)
    end = reply_end_ids(tokenizer)[0]
    assert ids[0] == tokenizer.boundary_id and ids[scored].tolist().count(end) == 2
    assert sum(not tokenizer.pieces[index] for index in ids) == 1 + len(conversation)
    assert b"".join(tokenizer.pieces[i] for i in ids[scored]).decode() == "The wren found<s>A fox \U0001f426"
    prompt = encode_prompt(tokenizer, conversation[:2]).tolist()
    assert ids[: len(prompt)].tolist() == prompt and scored.argmax() == len(prompt)


def test_a_template_that_cannot_serve_is_explained(tmp_path):
    with pytest.raises(UserError, match="no special token"):
        template_of(character_tokenizer(set("ab"), with_boundary=False))
    for template, reason in [
        ("{{ raise_exception('no system turn, please') }}", "no system turn, please"),
        ("{{ messages.append(1) }}", "unsafe"),
        (
            "{% for m in messages %}{{ m.content }}{% endfor %}{{ '' if add_generation_prompt else '<|im_end|>' }}",
            "earlier",
        ),
        ("{% if %}", "fails on this conversation"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "no special token"),
    ]:
        tokenizer = import_tokenizer(str(byte_level(tmp_path, CHATML_TOKENS, chat_template=template)))
        with pytest.raises(UserError, match=reason):
            encode_conversation(tokenizer, CONVERSATION)


def test_a_tokenizer_without_config_json_keeps_its_boundary_or_is_refused(tmp_path):
    byte_level(tmp_path, CHATML_TOKENS, bos_token="<|endoftext|>", eos_token="<|im_end|>")
    for path in (tmp_path, tmp_path / "tokenizer.json"):
        tokenizer = existing_tokenizer(str(path))
        assert spelt(tokenizer, [tokenizer.boundary_id, *tokenizer.end_ids]) == "<|endoftext|><|im_end|>"
    (tmp_path / "tokenizer_config.json").unlink()
    assert import_tokenizer(str(tmp_path)).boundary_id == tokenizer.boundary_id
    with pytest.raises(UserError, match="eos_token"):
        import_tokenizer(str(byte_level(tmp_path / "unusual", ["[STOP]"])))


def test_a_name_that_may_be_local_never_reaches_the_hub(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, **_: asked.append(repo) or tmp_path / "hub")
    monkeypatch.chdir(tmp_path)
    byte_level(tmp_path / "hub", CHATML_TOKENS)
    (tmp_path / "runs" / "secret").mkdir(parents=True)
    local = ["secret", "hf:secret", "out/secret", "data/secret", "runs/secert", "rusn/secret", "./secret", "../secret"]
    for name in [*local, "~/secret", "/secret", "a/b/secret", "acme/secret.pt", "acme/secret/"]:
        for open_by_name in (load_model, existing_tokenizer):
            with pytest.raises(UserError, match="there is no"):
                open_by_name(name)
    assert not asked
    for name in ("gpt2-xl", "owner/secret", "hf:runs/model"):
        import_tokenizer(name)
    assert asked == ["openai-community/gpt2-xl", "owner/secret", "runs/model"]


def test_what_a_checkpoint_stores_follows_from_the_data_and_the_base(tmp_path):
    def stored(*arguments):
        tokenizer = load_tokenizer(**tokenizer_to_store(*arguments).state())
        return tokenizer.chat_template, tokenizer.begins_with_boundary

    ours = train_bpe(SAMPLE, 300)
    assistant = tokenizer_to_store(ours, None, True)
    assert stored(ours, None, False) == stored(assistant, None, False) == (None, True)
    assert stored(ours, assistant, False) == stored(ours, None, True) == (template_of(ours), True)

    theirs = import_tokenizer(str(byte_level(tmp_path, CHATML_TOKENS, eos_token="<|endoftext|>", chat_template=CHATML)))
    assert stored(theirs, theirs, True) == (CHATML, False) and stored(theirs, theirs, False) == (CHATML, True)
    bare = json.loads(theirs.blob) | {"imported": {}}
    one_long_text = load_tokenizer("huggingface", json.dumps(bare | {"boundary_id": None}).encode())
    assert stored(one_long_text, theirs, False) == (CHATML, False)
    with pytest.raises(UserError, match="not in the model's chat template"):
        stored(load_tokenizer("huggingface", json.dumps(bare).encode()), theirs, True)


def test_base_and_instruct_are_told_apart_and_each_matches_what_format_1_stored(tmp_path):
    base = import_tokenizer(str(byte_level(tmp_path / "base", CHATML_TOKENS, eos_token="<|endoftext|>")))
    text_end, start, end = (base.special_ids[name] for name in CHATML_TOKENS)
    names = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    folder = byte_level(tmp_path / "instruct", CHATML_TOKENS, **names, chat_template=CHATML)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [text_end, end]}))
    instruct = load_tokenizer(**import_tokenizer(str(folder)).state())
    assert (instruct.boundary_id, instruct.end_ids, instruct.pad_id) == (text_end, [end, text_end], text_end)

    def stored(boundary_id, end_id):
        blob = json.dumps({"definition": base.definition, "boundary_id": boundary_id, "end_id": end_id})
        return load_tokenizer("huggingface", blob.encode())

    assert base.fingerprint == instruct.fingerprint == stored(start, end).fingerprint
    assert not tokenizers_match(base, instruct) and not tokenizers_match(stored(text_end, text_end), stored(start, end))
    assert tokenizers_match(instruct, stored(start, end)) and not tokenizers_match(instruct, stored(text_end, text_end))
    assert tokenizers_match(base, stored(text_end, text_end)) and tokenizers_match(base, stored(None, text_end))


def test_a_llama_tokenizer_is_the_same_with_and_without_its_sentencepiece_file(tmp_path):
    original = train_bpe(SAMPLE, 400)
    both, alone = (import_tokenizer(str(llama(tmp_path / str(keep), keep))) for keep in (True, False))
    assert (both.kind, alone.kind) == ("sentencepiece", "huggingface")
    assert tokenizers_match(original, both) and tokenizers_match(original, alone) and tokenizers_match(both, alone)
    assert (alone.boundary_id, alone.end_ids) == (1, [2])
    for text in SAMPLE[:20] + [text for text in AWKWARD if "\u2581" not in text and not text.startswith(" ")]:
        assert alone.encode(text).tolist() == both.encode(text).tolist() == original.encode(text).tolist()


@pytest.mark.slow
def test_smollm2_instruct_has_transformers_ids():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, theirs = import_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    assert len(ours.encode("<|im_start|>user\nHi<|im_end|>\n", special_tokens=True)) == 6
    assert encode_conversation(ours, CONVERSATION)[0].tolist() == theirs.apply_chat_template(CONVERSATION)["input_ids"]
    assert ours.boundary_id == ours.special_ids["<|endoftext|>"]
    assert not tokenizers_match(ours, import_tokenizer("HuggingFaceTB/SmolLM2-135M"))
