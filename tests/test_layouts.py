"""Records in the layouts that people keep conversations in."""

import json

import pandas
import pytest
from helpers import stories, write_jsonl

from parts.errors import UserError
from parts.text.reading import Reader, Reading

PAIRS = [(f"What about {n}?", text[: 5 + n % 40].strip()) for n, text in enumerate(stories(120))]


def messages(*said, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]
    return [{"role": "system", "content": system}, *turns] if system else turns


# Each opening prompt begins two conversations, one of them with a system turn and a second exchange.
CHATS = [messages(*pair) for pair in PAIRS] + [
    messages(*pair, "And?", "No more.", system="Be brief.") for pair in PAIRS
]


def turns_of(path, **options):
    return [chunk.turns for chunk in Reader(str(path), Reading(**options)).chunks()]


LAYOUTS = {
    "messages": lambda q, a: {"prompt": q, "id": "x", "messages": messages(q, a)},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "by columns": lambda q, a: {"dialogue": {"from": ["human", "gpt"], "value": [q, a]}},
    "bare list": lambda q, a: messages(q, a),
    "nested, in parts": lambda q, a: {"row": {"chat": messages([{"type": "text", "text": q}], a)}},
    "unanswered end": lambda q, a: {"messages": messages(q, a, "Thanks.")},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a, "text": f"### Task\n{q}\n### Response\n{a}"},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "two lists": lambda q, a: {"prompt": messages(q), "completion": messages(q, a)[1:]},
    "answers": lambda q, a: {"Question": q, "Answer": a},
    "worked": lambda q, a: {"problem": q, "solution": a, "answer": "7"},
    "prompt twice": lambda q, a: {"prompt": q, "question": q, "response": a},
    "senders": lambda q, a: {"chat": [{"Sender": "human", "Message": q}, {"Sender": "ai", "Message": a}]},
    "parts": lambda q, a: {"contents": [{"role": r, "parts": [{"text": t}]} for r, t in (("user", q), ("model", a))]},
    "reply apart": lambda q, a: {"messages": messages(q), "response": a},
    "reply twice": lambda q, a: {"messages": messages(q, a), "response": a},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_turns_in_every_format(tmp_path, name):
    records = [LAYOUTS[name](*pair) for pair in PAIRS]
    paths = [write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "a.json", tmp_path / "wrapped.json"]
    paths[1].write_text(json.dumps(records))
    paths[2].write_text(json.dumps({"version": 1, "data": records}))
    if name in ("messages", "sharegpt", "alpaca"):
        paths += [tmp_path / "a.csv", tmp_path / "a.parquet", tmp_path / "columns.json"]
        frame = pandas.DataFrame(records)
        frame.to_csv(paths[3]), frame.to_parquet(paths[4]), frame.to_json(paths[5])
    for path in paths:
        assert turns_of(path) == [(("user", q), ("assistant", a)) for q, a in PAIRS], path.name


def test_system_history_and_input_are_kept(tmp_path):
    record = {"instruction": "Add.", "input": "1 2", "output": "3", "system": "Count.", "history": [["Hi", "Hello"]]}
    turns = (("system", "Count."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Add.\n\n1 2"), ("assistant", "3"))
    assert turns_of(write_jsonl(tmp_path / "a.jsonl", [record])) == [turns]
    assert turns_of(tmp_path / "a.jsonl", text_field="instruction,output") == [()]  # plain text, since it was asked for


def test_no_part_of_an_exchange_is_dropped(tmp_path):
    record = {"history": messages("Hi", "Hello"), "instruction": "Pick.", "question": "Which?", "choices": ["A", "B"]}
    turns = (("user", "Hi"), ("assistant", "Hello"), ("user", "Pick.\n\nWhich?\n\nA\nB"), ("assistant", "B"))
    assert turns_of(write_jsonl(tmp_path / "a.jsonl", [record | {"answer": "B"}])) == [turns]
    usual = {"instruction": "Add.", "output": "3"}
    path = write_jsonl(tmp_path / "late.jsonl", [usual] * 300 + [usual | {"system": "Count.", "input": "1 2"}])
    assert turns_of(path)[-1] == (("system", "Count."), ("user", "Add.\n\n1 2"), ("assistant", "3"))


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": ["Why so?", "It is so."]},
        {"conversation": [{"human": "Why?", "assistant": "It has always been so."}]},
        {"instruction": "Why?", "instances": [{"output": "It has always been so."}]},
        {"prompt": "Why?", "chosen": "It has always been so.", "rejected": "No."},
    ],
)
def test_an_unknown_layout_is_not_mined_for_plain_text(tmp_path, record):
    with pytest.raises(UserError, match="seems to hold conversations.*--text_field"):
        turns_of(write_jsonl(tmp_path / "a.jsonl", [record]))


@pytest.mark.parametrize(
    ("turns", "fault"),
    [
        ([*messages("Hi"), {"role": "assistant", "content": "Go away.", "weight": 0}], "turn 2 has a weight of 0"),
        (messages("Hi"), "no reply"),
        (messages("Hi", " "), "turn 2 is an empty reply"),
        (messages("Hi", None), "turn 2 has no content"),
        (messages("Hi", "Hello")[1:], "no prompt"),
        ([*messages("Hi"), {"role": "narrator", "content": "Later."}], "turn 2 has the role 'narrator'"),
        ("Hi", "not a list of turns"),
    ],
)
def test_a_malformed_conversation_is_named_with_its_place(tmp_path, turns, fault):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in (CHATS[0], turns, CHATS[1])])
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{fault}.*--skip_bad"):
        turns_of(path)
    assert len(turns_of(path, skip_bad=True)) == 2


def test_a_choice_of_conversations_is_left_to_the_user(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"chosen": messages("Hi", "Hello"), "rejected": messages("Hi", "No")}])
    with pytest.raises(UserError, match="chosen, rejected.*--text_field"):
        turns_of(path)
    assert turns_of(path, text_field="chosen") == [(("user", "Hi"), ("assistant", "Hello"))]
    (tmp_path / "README.md").write_text("Some chats.")
    with pytest.raises(UserError, match="one holds conversations and the other plain text"):
        turns_of(tmp_path, text_field="chosen")
