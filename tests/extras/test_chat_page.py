"""The steps of docs/chat.md, as they are written there, at a tiny size."""

import itertools
import json
import re
import shlex

import pytest
import torch
import transformers
from helpers import ROOT, run, stories, write_jsonl, write_text

PAGE = (ROOT / "docs/chat.md").read_text("utf-8")
ANSWERS = {"Who found the ball?": "The wren did.", "Who hid the hat?": "Old Tom."}
SMALLER = {
    "prepare.py --input=text.txt": "--vocab_size=330",
    "prepare.py --input=chats.jsonl --tokenizer=out/base --out_dir": "--val_fraction=0.1",
    "train.py --dataset": "--n_layer=2 --n_head=2 --n_embd=32 --block_size=64 --max_iters=20 --warmup_iters=2",
    "train.py --init_from=out/base --dataset=chats": "--max_iters=150 --warmup_iters=5 --learning_rate=0.01",
    "train.py --init_from=out/base --dataset=faq": "--stop_after=2",
    "train.py": "--batch_size=4 --eval_iters=2 --device=cpu --dtype=float32",
    "sample.py": "--temperature=0",
    "evaluate.py --ckpt=out/chat --tasks": "--tasks=who --task_dir=tasks",  # PIQA would be a download
}


def write_inputs(folder):
    write_text(folder / "text.txt", stories(200))
    chats = [json.loads(re.search(r"```json\n(.*)\n```", PAGE)[1])]
    for number, pair in enumerate(30 * list(itertools.product(ANSWERS, repeat=2))):
        messages = []
        for question in pair:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": ANSWERS[question]}]
        messages[0]["content"] = f"{number} {pair[0]}"  # those that open alike would all stay on one side of the split
        chats.append({"messages": messages})
    write_jsonl(folder / "chats.jsonl", chats)
    rows = write_jsonl(folder / "tasks/rows.jsonl", [{"start": "assistant\nThe wren"}])
    task = {"task": "who", "output_type": "multiple_choice", "test_split": "test", "dataset_path": "json"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(rows)}, "cache_dir": str(folder / "cache")}}
    task |= {"doc_to_text": "{{start}}", "doc_to_choice": ["did.", "zzq."], "doc_to_target": 0}
    (folder / "tasks/who.yaml").write_text(json.dumps(task))


@pytest.mark.slow
def test_the_page_leads_from_text_to_an_exported_assistant(tmp_path):
    write_inputs(tmp_path)
    outputs = []
    for command in re.findall(r"^python (.*)$", PAGE.partition("## Starting from")[0], re.MULTILINE):
        more = " ".join(flags for start, flags in SMALLER.items() if command.startswith(start))
        outputs.append(run(*shlex.split(f"{command} {more}"), cwd=tmp_path, stdin="\n".join(ANSWERS)).out)
    once, conversation, score, tasks = outputs[4:8]
    assert once == "The wren did.\n" and conversation.splitlines() == list(ANSWERS.values())
    assert json.loads(score)["loss"] < 0.5 and json.loads(tasks)["tasks"]["who"]["acc"] == 1

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "chat-hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "chat-hf")
    question = [{"role": "user", "content": "Who hid the hat?"}]
    assert tokenizer.apply_chat_template(question, tokenize=False) == "<s>user\nWho hid the hat?</s>"
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        reply = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].size(1) :]
    assert tokenizer.decode(reply) == "Old Tom.</s>"
    assert tokenizer.chat_template.encode() in (tmp_path / "chat.gguf").read_bytes()
