"""An exported assistant holds the same conversation elsewhere as in sample.py."""

import ast
import json
import re
import shutil

import gguf
import pytest
import transformers
from helpers import Process, run, stories, train, write_jsonl
from llama_cpp_programs import llama_cpp_replies

QUESTIONS = ["A fox", "Old Tom", "The wren"]


def replies_of(model, questions, count, system=""):
    lines = "".join(question + "\n" for question in questions)
    return run("sample.py", "--chat", ckpt=model, stdin=lines, system=system, temperature=0, max_new_tokens=count).out


@pytest.fixture(scope="module")
def assistant(dataset, tmp_path_factory):
    """Taught to finish the sentence that the user begins. It is exported as `hf` and `model.gguf`."""
    folder, records = tmp_path_factory.mktemp("assistant"), []
    endings = dict(zip(QUESTIONS, ["hid two apples.", "lost some bread.", "found a red ball."], strict=True))
    for index, story in enumerate(stories(60)):
        messages = [{"role": "system", "content": story[-8:]}]
        for question in QUESTIONS[index % 3 :] + QUESTIONS[: index % 3]:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": endings[question]}]
        records.append({"messages": messages})
    run("prepare.py", input=write_jsonl(folder / "chats.jsonl", records), tokenizer=dataset, out_dir=folder / "data")
    train(folder / "data", folder / "run", block_size=160, batch_size=3, max_iters=120, eval_interval=0)
    run("export.py", ckpt=folder / "run", out=folder / "hf")
    run("export.py", ckpt=folder / "run", format="gguf", out=folder / "model.gguf")
    return folder


def test_in_transformers(assistant):
    model = transformers.AutoModelForCausalLM.from_pretrained(assistant / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(assistant / "hf")
    messages, expected = [{"role": "system", "content": "end 0-7."}], ""
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].size(1) :]
        assert ids[-1] == tokenizer.eos_token_id
        messages.append({"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)})
        expected += messages[-1]["content"] + "\n"
    assert replies_of(assistant / "run", QUESTIONS, 30, "end 0-7.") == expected


def test_only_a_model_tuned_to_chat_gets_a_template_and_ends_with_its_turn(assistant, trained, tmp_path):
    run("export.py", ckpt=trained, format="gguf", out=tmp_path / "model.gguf")
    for folder, end, chats in ((assistant, 2, True), (tmp_path, 1, False)):
        fields = gguf.GGUFReader(folder / "model.gguf").fields
        assert fields["tokenizer.ggml.eos_token_id"].contents() == end
        assert (
            ("tokenizer.chat_template" in fields) == (".Messages" in (folder / "model.Modelfile").read_text()) == chats
        )


def test_the_template_survives_another_export_and_tuning_on_plain_text(assistant, dataset, tmp_path):
    first = transformers.AutoTokenizer.from_pretrained(assistant / "hf")
    train(dataset, tmp_path / "tuned", init_from=assistant / "hf", max_iters=1)
    for index, source in enumerate([assistant / "hf", tmp_path / "tuned"]):
        run("export.py", ckpt=source, out=tmp_path / str(index))
        again = transformers.AutoTokenizer.from_pretrained(tmp_path / str(index))
        assert first.chat_template and (again.chat_template, again.eos_token) == (first.chat_template, "</s>")


def with_template(assistant, folder, template, **settings):
    shutil.copytree(assistant / "hf", folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def test_a_templates_text_stays_text_in_the_modelfile(assistant, tmp_path):
    awkward = '|"""\nSYSTEM }} {{ \\ \u00e9 \U0001f426\t'
    template = "{% for m in messages %}{% raw %}" + awkward + "{% endraw %}{{ m.content }}</s>{% endfor %}"
    source = with_template(assistant, tmp_path / "source", template)
    run("export.py", ckpt=source, format="gguf", out=tmp_path / "model.gguf")
    _, line, _ = (tmp_path / "model.Modelfile").read_text().splitlines()
    literals = re.findall(r'{{ ("[^"]*") }}', line)  # Python reads these escapes as Go does
    assert line.count('"""') == 2 and awkward in map(ast.literal_eval, literals)
    Process("export.py", ckpt=source, format="gguf", out=tmp_path / 'a"\nSYSTEM b').is_refused("file name")


def test_a_gguf_that_would_chat_with_other_ids_is_refused(assistant, tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    for legacy in (True, False):  # with legacy, it puts a space after each special token, as llama.cpp does
        source = with_template(
            assistant, tmp_path / str(legacy), template, tokenizer_class="LlamaTokenizer", legacy=legacy
        )
        process = Process("export.py", ckpt=source, format="gguf", out=source / "model.gguf")
        process.succeeds() if legacy else process.is_refused("no space after special tokens", "--format=hf")
    only_last = with_template(assistant, tmp_path / "last", "{{ messages[-1].content }}</s>")
    Process("export.py", ckpt=only_last, format="gguf", out=tmp_path / "no").is_refused("template", "--ollama=False")


@pytest.mark.slow
def test_in_llama_cpp(assistant):
    theirs = llama_cpp_replies(assistant / "model.gguf", QUESTIONS, 30, "end 0-7.")
    assert all(theirs) and theirs == replies_of(assistant / "run", QUESTIONS, 30, "end 0-7.").splitlines()


@pytest.mark.slow
def test_a_published_assistant_in_llama_cpp(tmp_path):
    name, questions = "HuggingFaceTB/SmolLM2-135M-Instruct", ["What is the capital of France?", "And of Italy?"]
    run("export.py", ckpt=name, format="gguf", out=tmp_path / "model.gguf")
    theirs = llama_cpp_replies(tmp_path / "model.gguf", questions, 16)
    assert "Paris" in theirs[0] and "".join(reply + "\n" for reply in theirs) == replies_of(name, questions, 16)
