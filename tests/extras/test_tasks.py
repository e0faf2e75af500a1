"""lm-eval's scores through our adapter, against its own on the export."""

import json

import lm_eval
import pytest
from helpers import run, stories, write_jsonl
from lm_eval.tasks import TaskManager

from extras.tasks import score_tasks
from parts.checkpoint import load_model
from parts.errors import UserError

TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{start}}",
        "doc_to_choice": "{{[next, 'a', 'the', 'two apples.']}}",
        "doc_to_target": 0,
        "num_fewshot": 1,
    },
    "pairs": {  # without a context, as in BLiMP
        "output_type": "multiple_choice",
        "doc_to_text": "",
        "doc_to_choice": "{{[start[:12], start[1:13]]}}",
        "doc_to_target": 0,
    },
    "last_word": {"output_type": "loglikelihood", "doc_to_text": "{{text}} The", "doc_to_target": " end"},
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "{{start}}",
        "doc_to_target": "{{text}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 9, "do_sample": False},
        "metric_list": [{"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}],
    },
}


@pytest.fixture(scope="module")
def task_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = []
    for index, text in enumerate(stories(14, seed=7)):
        words, cut = text.split(), 2 + index % 6
        rows.append({"text": text, "start": " ".join(words[:cut]), "next": words[cut]})
    data = {"data_files": {"test": str(write_jsonl(folder / "rows.jsonl", rows))}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        source = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(source | task))
    return folder


@pytest.mark.parametrize("num_fewshot, with_code", [(2, False), pytest.param(None, True, marks=pytest.mark.slow)])
def test_scores_equal_lm_evals_own_on_the_export(
    trained, task_dir, tmp_path, shared, capfd, monkeypatch, num_fewshot, with_code
):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(shared / "modules"))
    ours = score_tasks(
        *load_model(str(trained)), list(TASKS), str(task_dir), limit=13, batch_size=4, num_fewshot=num_fewshot
    )
    printed = capfd.readouterr()
    assert printed.out == "" and "lose their start" in printed.err
    run("export.py", ckpt=trained, out=tmp_path, with_code=with_code)
    theirs = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(tmp_path), "trust_remote_code": with_code},
        list(TASKS),
        device="cpu",
        limit=13,
        num_fewshot=num_fewshot,
        bootstrap_iters=0,
        task_manager=TaskManager(include_path=task_dir, include_defaults=False),
    )["results"]
    metrics = {"choice": ["acc", "acc_norm"], "pairs": ["acc"], "last_word": ["acc", "perplexity"]}
    for task, names in (metrics | {"whole": ["bits_per_byte"], "write": ["chrf"]}).items():
        for name in names:
            assert ours[task][name] == pytest.approx(theirs[task][f"{name},none"], rel=1e-5), (task, name)
    assert ours["write"]["chrf"] > 0 and 0 < ours["choice"]["acc"] < 1


def test_a_task_that_cannot_be_loaded_is_named(trained, tmp_path):
    model, tokenizer = load_model(str(trained))
    with pytest.raises(UserError, match="not a folder with .yaml"):
        score_tasks(model, tokenizer, ["lost"], str(tmp_path), 0, 4)
    task = {"task": "lost", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "gone.jsonl")}}
    (tmp_path / "lost.yaml").write_text(json.dumps(task))
    with pytest.raises(UserError, match="cannot load lost.*gone.jsonl"):
        score_tasks(model, tokenizer, ["lost"], str(tmp_path), 0, 4)


@pytest.mark.slow
def test_a_misspelt_task_is_matched_against_lm_evals_own(trained):
    with pytest.raises(UserError, match="Did you mean hellaswag"):
        score_tasks(*load_model(str(trained)), ["helaswag"], "", 0, 4)
