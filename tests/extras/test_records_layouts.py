"""Accounting for each record: all of it is read, or the command stops and offers ways that work."""

import json
import re
import shlex

import pandas
import pytest
from helpers import stories, write_jsonl

from parts.errors import UserError
from parts.text import Reader, Reading

PAIRS = [(f"What about {n}?", " ".join(text.split())) for n, text in enumerate(stories(12))]
THOUGHT = "Let me think about that for a moment."
FORMATS = ("jsonl", "json", "csv", "parquet")


def messages(*said, **of_last):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]
    return [*turns[:-1], turns[-1] | of_last]


def save(folder, records, format="jsonl"):
    path, frame = folder / f"a.{format}", pandas.DataFrame(records)
    writers = {"jsonl": lambda path: write_jsonl(path, records), "csv": frame.to_csv, "parquet": frame.to_parquet}
    writers.get(format, lambda path: path.write_text(json.dumps({"version": 1, "data": records})))(path)
    return path


def read(path, **options):
    """A conversation as what its turns say, and a text as it is."""
    chunks = Reader(str(path), Reading(**options), "train").chunks()
    return [tuple(said for _, said in chunk.turns) or chunk.text for chunk in chunks]


def offers(path, **options):
    """The refusal, and what each command and the function in it would read."""
    with pytest.raises(UserError) as refusal:
        read(path, skip_bad=True, **options)
    message, results = str(refusal.value), []
    for command in re.findall(r"^  python .*", message, re.M):
        results.append(read(path, **dict(w[2:].split("=", 1) for w in shlex.split(command) if "_field=" in w)))
    exec(message[message.index("from parts.") :], names := {})
    return message, [*results, read(path, read=names["read"])]


KNOWN = {
    "messages": lambda q, a: {"prompt": q, "id": "x", "messages": messages(q, a)},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "by columns": lambda q, a: {"dialogue": {"from": ["human", "gpt"], "value": [q, a]}},
    "nested": lambda q, a: {"row": {"talk": messages(q, a)}},
    "unanswered end": lambda q, a: {"messages": messages(q, a, "Thanks for all of that.")},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a, "text": f"### Task\n{q}\n### Response\n{a}"},
    "two lists": lambda q, a: {"prompt": messages(q), "completion": messages(q, a)[1:]},
    "plural": lambda q, a: {"Question_ID": 7, "Questions": q, "Answers": a, "Category": "Odds and ends"},
    "targets": lambda q, a: {"kind": "village", "input": q, "target": a, "date": "Tue, 1 May 2001"},
    "spans": lambda q, a: {"question": q, "answers": {"text": [a, a], "answer_start": [0, 0]}},
    "worked": lambda q, a: {"problem": q, "solution": a, "answer": "7"},
    "prompt twice": lambda q, a: {"prompt": q, "question": q, "response": a},
    "senders": lambda q, a: {"chat": [{"Sender": "human", "Message": q}, {"Sender": "ai", "Message": a}]},
    "parts": lambda q, a: {"contents": [{"role": r, "parts": [{"text": t}]} for r, t in (("user", q), ("model", a))]},
    "typed": lambda q, a: {"messages": messages(*([{"type": "text", "value": text}] for text in (q, a)), weight=1.0)},
    "reply apart": lambda q, a: {"messages": messages(q), "response": a},
    "exchanges": lambda q, a: {"rounds": [{"human": q, "assistant": a}]},
    "preference": lambda q, a: {"prompt": q, "chosen": a, "rejected": THOUGHT},
    "yes or no": lambda q, a: {"prompt": q, "chosen": a, "rejected": "Yes"},
    "preferred turn": lambda q, a: {
        "chat": messages(q),
        "chosen": messages(q, a)[1],
        "rejected": messages(q, "No.")[1],
    },
    "preferred list": lambda q, a: {"prompt": q, "chosen": messages(q, a), "rejected": messages(q, THOUGHT)},
    "end mark": lambda q, a: {"prompt": q, "completion": a + (" </s>" if len(a) % 2 else "<|im_end|>\n")},
}


@pytest.mark.parametrize("name", KNOWN)
def test_every_known_layout_gives_the_same_turns_in_every_format(tmp_path, name):
    for format in FORMATS:
        assert read(save(tmp_path, [KNOWN[name](*pair) for pair in PAIRS], format)) == PAIRS, format


def test_a_hub_datasets_rows_are_accounted_for_in_the_same_way(tmp_path):
    for name in ("typed", "preferred turn", "exchanges"):
        write_jsonl(tmp_path / name / "train.jsonl", [KNOWN[name](*pair) for pair in PAIRS])
        assert read(f"hf:{tmp_path / name}") == PAIRS
    write_jsonl(tmp_path / "own" / "train.jsonl", [{"frage": q, "antwort": a} for q, a in PAIRS])
    assert PAIRS in offers(f"hf:{tmp_path / 'own'}")[1]


def test_no_part_of_an_exchange_is_dropped(tmp_path):
    record = {"system": "Count.", "history": [["Hi", "Hello"]], "instruction": "Pick.", "question": "Which?"}
    path = save(tmp_path, [record | {"choices": ["A", "B"], "answer": answer} for answer in (2, False, "a </s> b")])
    (first, *_) = Reader(str(path), Reading()).chunks()
    assert [role for role, _ in first.turns] == ["system", "user", "assistant", "user", "assistant"]
    assert read(path) == [("Count.", "Hi", "Hello", "Pick.\n\nWhich?\n\nA\nB", a) for a in ("2", "false", "a </s> b")]
    assert read(path, text_field="instruction,question") == ["Pick.\n\nWhich?"] * 3
    usual = {"instruction": "Add.", "output": "3"}
    path = save(tmp_path, [usual] * 300 + [usual | {"system": "Count.", "input": "1 2"}])
    assert read(path)[-1] == ("Count.", "Add.\n\n1 2", "3")
    assert read(save(tmp_path, [KNOWN["exchanges"](*pair) for pair in PAIRS]), text_field="rounds") == PAIRS
    assert read(write_jsonl(tmp_path / "bare.jsonl", [messages(*pair) for pair in PAIRS])) == PAIRS


DOUBTFUL = {  # a record, and something that one of the offers must give
    "reasoning": (lambda q, a: {"Question": q, "Why": THOUGHT, "Response": a}, lambda q, a: (q, f"{THOUGHT}\n\n{a}")),
    "in a turn": (lambda q, a: {"messages": messages(q, a, musing=THOUGHT)}, lambda q, a: (q, f"{THOUGHT}\n\n{a}")),
    "left out": (lambda q, a: {"messages": messages(q, a, thinking=THOUGHT)}, lambda q, a: (q, a)),
    "beside turns": (lambda q, a: {"scene": THOUGHT, "chat": messages(q, a)}, lambda q, a: (THOUGHT, q, a)),
    "options": (lambda q, a: {"Question": q, "opa": 3, "opb": 3, "Answer": "b"}, lambda q, a: (f"{q}\n\n3\n\n3", "b")),
    "candidates": (lambda q, a: {"query": q, "candidates": ["x"], "answer": "x"}, None),
    "ordinals": (lambda q, a: {"question": q, "first": "x" * len(a), "answer": "first"}, None),
    "title": (lambda q, a: {"title": q, "body": a}, lambda q, a: (q, a)),
    "named text": (lambda q, a: {"content": q, "summary": a}, lambda q, a: (q, a)),
    "own names": (lambda q, a: {"id": 1, "frage": q, "antwort": a}, lambda q, a: (q, a)),
    "number": (lambda q, a: {"riddle": q, "total": 5}, lambda q, a: (q, "5")),
    "lone reply": (lambda q, a: {"wish": "tale", "response": a}, lambda q, a: ("tale", a)),
    "ranked": (lambda q, a: {"instruction": q, "output": [a, THOUGHT]}, lambda q, a: (q, a)),
    "intents": (lambda q, a: {"patterns": [q, "Why?"], "responses": [a, THOUGHT]}, lambda q, a: (q, a)),
    "instances": (lambda q, a: {"task": q, "tries": [{"output": a}, {"output": THOUGHT}]}, lambda q, a: (q, a)),
    "alternating": (lambda q, a: {"data": [q, a, "And?", THOUGHT]}, lambda q, a: (q, a, "And?", THOUGHT)),
    "short pair": (lambda q, a: {"sum": "1 + 1", "gives": 2, "n": len(q)}, None),
    "comma": (lambda q, a: {"Ask, please": q, "Say": a}, lambda q, a: (q, a)),
    "own exchanges": (lambda q, a: {"talk": [{"ask": q, "say": a}] * 2}, lambda q, a: (q, a, q, a)),
    "two texts": (lambda q, a: {"text": a, "abstract": THOUGHT}, lambda q, a: f"{a}\n\n{THOUGHT}"),
}


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
@pytest.mark.parametrize("name", DOUBTFUL)
def test_leftover_prose_stops_the_command_and_every_way_offered_works(tmp_path, name, format):
    make, expected = DOUBTFUL[name]
    message, results = offers(save(tmp_path, [make(*pair) for pair in PAIRS], format))
    assert PAIRS[0][0] in message or THOUGHT in message or name in ("lone reply", "short pair")
    assert len(results) > 1
    assert all(len(result) == len(PAIRS) for result in results)
    assert not expected or [expected(*pair) for pair in PAIRS] in results


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_the_function_offered_reads_what_the_first_command_does(tmp_path, format):
    speakers = [{"log": [{"who": "A", "says": text} for text in (q, a, q, a)]} for q, a in PAIRS]
    results = offers(save(tmp_path, speakers, format))[1]
    assert results[0] == results[-1] == [pair * 2 for pair in PAIRS]
    results = offers(save(tmp_path, [{"question": q, "A": "x", "B": "y", "answer": "A"} for q, _ in PAIRS], format))[1]
    assert results[-1] == [(f"{q}\nx\ny", "A") for q, _ in PAIRS]


def test_short_options_are_looked_for_in_every_record(tmp_path):
    usual = {"question": "Why?", "answer": "B"}
    path = save(tmp_path, [usual] * 500 + [usual | {"source": "web"}, usual | {"A": "x", "B": "y"}])
    message, results = offers(path)
    assert "line 502" in message and results[0][-1] == ("Why?\n\nx\n\ny", "B")


def test_a_grade_is_a_tag(tmp_path):
    graded = [{"prompt": q, "response": a, "score": n % 5, "rating": 1 + n % 5} for n, (q, a) in enumerate(PAIRS)]
    assert read(save(tmp_path, graded)) == PAIRS


def test_prose_is_looked_for_in_every_record(tmp_path):
    usual = {"question": "Why?", "answer": "Because.", "hint": ""}
    message, results = offers(save(tmp_path, [usual] * 500 + [usual | {"note": THOUGHT}]))
    assert "line 501" in message and results[0][-1] == (f"Why?\n\n{THOUGHT}", "Because.")
    with pytest.raises(UserError, match="no record .* has a field nite"):
        read(tmp_path / "a.jsonl", prompt_field="question,nite", reply_field="answer")


def test_tags_are_named_once_and_need_no_flag(tmp_path, capsys):
    about = {"url": "https://a.b/c d", "title": "A list of all the things that were lost", "label": 0, "n_words": 9}
    about |= {"author": "Johann Wolfgang von Goethe", "meta": {"note": THOUGHT}}
    path = save(tmp_path, [{"text": text} | about for _, text in PAIRS])
    assert read(path) == read(path) == [text for _, text in PAIRS]
    assert capsys.readouterr().err.count("not used: url, title, label, n_words, author, meta.note") == 1


def test_a_row_for_each_message_is_not_read_as_documents(tmp_path):
    rows = [turn | {"parent_id": None} for pair in PAIRS for turn in messages(*pair)]
    assert "each record is a single turn" in offers(save(tmp_path, rows, "csv"))[0]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("mark", "bad", "good"), [("label", False, True), ("weight", 0, 1)])
def test_a_record_that_is_marked_as_bad_is_left_out(tmp_path, format, mark, bad, good):
    path = save(tmp_path, [{"a": q, "b": a, mark: good if n % 2 else bad} for n, (q, a) in enumerate(PAIRS)], format)
    assert read(path, prompt_field="a", reply_field="b") == PAIRS[1::2]


@pytest.mark.parametrize(("mark", "bad", "good"), [("label", 0, 1), ("weight", 0.5, 1)])
def test_a_mark_of_uncertain_meaning_stops_the_command(tmp_path, mark, bad, good):
    records = [{"prompt": q, "completion": a, mark: good if n % 2 else bad} for n, (q, a) in enumerate(PAIRS)]
    assert offers(save(tmp_path, records))[1] == [PAIRS[1::2]]


@pytest.mark.parametrize(
    "make",
    [
        lambda q, a, on: {"prompt": q, "completion": a, "helpful": on},
        lambda q, a, on: {"prompt": q, "completion": a, "score": int(on)},
    ],
)
def test_a_switch_of_any_other_name_stops_the_command_until_the_fields_are_named(tmp_path, make):
    message, results = offers(save(tmp_path, [make(q, a, n % 2 == 1) for n, (q, a) in enumerate(PAIRS)]))
    assert "may say whether to learn" in message and len(results[0]) == len(PAIRS)


@pytest.mark.parametrize("mark", [{"loss": False}, {"loss_weight": 0.0}, {"weight": 0}])
def test_a_reply_that_is_marked_as_bad_is_seen_and_not_scored(tmp_path, mark):
    turns = messages("Hi", "Go away.", **mark) + messages("Again.", "Hello") + messages("Well?", "No.", **mark)
    (chunk,) = Reader(str(save(tmp_path, [{"messages": turns}, {"messages": turns[:2]}])), Reading()).chunks()
    assert len(chunk.turns) == 4 and chunk.learnt == (False, True)


@pytest.mark.parametrize("format", FORMATS)
def test_a_split_field_is_honoured_even_with_a_function(tmp_path, format):
    splits = ["train", "Validation", "test"] * 4
    path = save(tmp_path, [{"text": a, "fold": split} for (_, a), split in zip(PAIRS, splits, strict=True)], format)
    assert read(path) == read(path, read=lambda record: record["text"]) == [a for _, a in PAIRS[::3]]


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        ({"messages": messages("Hi", "Go away.", weight=0.5)}, "weight 0.5"),
        ({"messages": messages("Hi")}, "no reply"),
        ({"messages": messages("Hi", " </s>")}, "turn 2 is an empty reply"),
        ({"messages": messages("Hi", None)}, "turn 2 has no content"),
        ({"messages": messages("Hi", "Hello")[1:]}, "no prompt"),
        ({"messages": messages("Hi", "Later.", role="narrator")}, "turn 2 has the role 'narrator'"),
        ({"messages": messages("Hi", "", tool_calls=[{}])}, "calls a tool"),
        ({"messages": messages("Who?", "Tom"), "images": ["0"]}, "an image"),
        ({"messages": messages("<image>Who?", "Tom")}, "an image"),
        ({"messages": messages("Who?", "Tom"), "file": "tom.PNG"}, "an image"),
        ({"messages": messages([{"type": "image", "value": "0"}], "Tom")}, "not text"),
    ],
)
def test_a_malformed_conversation_is_named_with_its_place(tmp_path, record, fault):
    path = save(tmp_path, [{"messages": messages(*PAIRS[0])}, record, {"messages": messages(*PAIRS[1])}])
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{fault}.*--skip_bad"):
        read(path)
    assert read(path, skip_bad=True) == PAIRS[:2]


def test_a_function_gives_texts_turns_or_nothing_and_its_errors_name_the_record(tmp_path):
    path = save(tmp_path, [{"n": n, "x": q, "y": a} for n, (q, a) in enumerate(PAIRS)])
    assert read(path, read=lambda r: messages(r["x"], r["y"]) if r["n"] % 2 else None) == PAIRS[1::2]
    for function, fault in (
        (
            lambda r: str(1 / (3 - r["n"])),
            r"line 4: read\(\) fails at .*test_records_layouts.py, line \d+, with ZeroDiv.*'n': 3",
        ),
        (lambda r: r["n"], r"line 1: read\(\) must return"),
        (lambda r: messages("a", "b") if r["n"] else "a", "one holds conversations and the other plain text"),
    ):
        with pytest.raises(UserError, match=fault):
            read(path, read=function, skip_bad=True)
    (tmp_path / "a.txt").write_text("one<|endoftext|>two")
    assert read(tmp_path / "a.txt", read=lambda record: record["text"].upper()) == ["ONE", "TWO"]


def test_a_fields_name_stays_text_in_the_command_and_the_function_offered(tmp_path):
    assert PAIRS in offers(save(tmp_path, [{"it's $(x)": q, 'a "b"': a} for q, a in PAIRS]))[1]


def test_a_field_that_only_sounds_like_a_mark_is_named_and_not_obeyed(tmp_path, capsys):
    path = save(tmp_path, [{"messages": messages(q, a, mask=True), "deleted": True} for q, a in PAIRS])
    assert [chunk.learnt for chunk in Reader(str(path), Reading()).chunks()] == [()] * len(PAIRS)
    assert "not used: messages.mask, deleted" in capsys.readouterr().err


def test_columns_of_the_same_name_are_all_kept(tmp_path):
    (tmp_path / "a.csv").write_text("text, text,text\n" + "".join(f"a{n},b{n},c{n}\n" for n in range(5)))
    assert read(tmp_path / "a.csv", read=lambda record: " ".join(record.values()))[0] == "a0 b0 c0"
