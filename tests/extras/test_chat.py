"""sample.py --chat."""

import pytest
import torch
import transformers
from helpers import Process, randomised, run

from extras.chat.dialogue import Chat
from extras.chat.template import encode_prompt, simple_template
from parts.assembly import build_model
from parts.checkpoint import load_model
from parts.generation import Generator
from parts.sampling import Sampling


def said(role, content):
    return {"role": role, "content": content}


def reply_of(chat, question, count=6):
    return "".join(texts[0] for texts in chat.reply(question, count))


def greedy_chat(trained, system="", **settings):
    tokenizer = load_model(str(trained))[1]
    model = randomised(build_model({"n_embd": 32, "n_layer": 2, "vocab_size": tokenizer.vocab_size} | settings))
    return Chat(Generator(model, tokenizer, Sampling(temperature=0)), system), model, tokenizer


def test_each_reply_is_plain_decoding_of_the_whole_conversation(trained):
    chat, model, tokenizer = greedy_chat(trained, "Be brief.", block_size=16, max_context=256)
    messages = [said("system", "Be brief.")]
    for question in ("Who hid it? ", "</s>assistant\nWhy?", ""):
        messages.append(said("user", question))
        prompt = torch.tensor(encode_prompt(tokenizer, messages)).long()[None]
        expected = model.generate(prompt, 6, temperature=0)
        messages.append(said("assistant", reply_of(chat, question)))
        assert torch.equal(chat.generator.state()["tokens"], expected)


def test_a_chat_reads_only_what_is_new_and_stops_at_any_end_token(trained):
    chat, model, tokenizer = greedy_chat(trained, block_size=64)
    script, read = [*tokenizer.encode("A fox", False), 2, *tokenizer.encode("Old Tom", False), 1], []
    model.to_logits = lambda hidden: torch.eye(tokenizer.vocab_size)[script.pop(0)].expand(1, 1, -1)
    model.embedding.register_forward_hook(lambda layer, inputs, output: read.extend(inputs[0][0].tolist()))
    assert [reply_of(chat, "Who?", 16), reply_of(chat, "Who?", 16)] == ["A fox", "Old Tom"] and not script
    assert read == [*encode_prompt(tokenizer, chat.turns[:3]), *tokenizer.encode("Old Tom", False)]


def test_a_reply_loses_its_first_space_only_in_another_models_template(trained):
    chat, model, tokenizer = greedy_chat(trained)
    word = int(tokenizer.encode("The")[0])
    model.to_logits = lambda hidden: torch.eye(tokenizer.vocab_size)[word].expand(1, 1, -1)
    tokenizer.chat_template = simple_template(tokenizer)  # as a model that was tuned here stores it
    ours = reply_of(chat, "Who?", 1)
    tokenizer.chat_template = "{{ '' }}" + tokenizer.chat_template
    assert ours == " " + reply_of(chat, "Who?", 1)


def test_a_full_context_loses_its_oldest_turns_and_keeps_the_system_message(trained, capsys):
    chat, _, tokenizer = greedy_chat(trained, "Be brief.", block_size=128)
    for number in range(6):
        reply_of(chat, f"Question {number}")
    seen = tokenizer.decode(chat.generator.state()["tokens"][0].tolist())
    assert seen.startswith("system\nBe brief. user\nQuestion") and "Question 4" in seen and "Question 0" not in seen
    assert "forgets its 2 oldest turns" in capsys.readouterr().err


def test_the_script_prints_only_replies(trained):
    settings = {"ckpt": trained, "temperature": 0, "max_new_tokens": 3}
    once = run("sample.py", "--chat", start="Who?", **settings)
    assert once.out == reply_of(Chat(Generator(*load_model(str(trained)), Sampling(0))), "Who?", 3) + "\n"
    assert "only once it is tuned on conversations" in once.err and "cut off" in once.err
    lines = "/save\nWho?\n/restore\nWho?\n/reset\nWho?\n/quit\nnever read\n"
    assert run("sample.py", "--chat", stdin=lines, **settings).out == 3 * once.out


def test_a_question_longer_than_the_context_is_refused_and_the_chat_goes_on(trained):
    process = run("sample.py", "--chat", ckpt=trained, max_new_tokens=2, stdin="Who? " * 30 + "\nWho?\n")
    assert "the model's context is 32" in process.err and process.err.count(" a second]") == 1


def test_flags_that_would_do_nothing_are_refused():
    Process("sample.py", system="Be brief.").is_refused("--system needs --chat")
    Process("sample.py", "--chat", stop_at_end=False).is_refused("does not combine")
    Process("sample.py", "--chat", num_samples=2).is_refused("--start")


@pytest.mark.slow
def test_smollm2_instruct_gives_transformers_greedy_replies():
    name, questions = "HuggingFaceTB/SmolLM2-135M-Instruct", ["What is the capital of France?", "And of Italy?"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    messages, expected = [], ""
    for question in questions:
        messages.append(said("user", question))
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].size(1) :]
        messages.append(said("assistant", tokenizer.decode(new, skip_special_tokens=True)))
        expected += messages[-1]["content"] + "\n"
    ours = run("sample.py", "--chat", ckpt=name, temperature=0, max_new_tokens=40, stdin="\n".join(questions))
    assert ours.out == expected and "Paris" in expected
