"""By default, every run on a dataset is scored on the same validation tokens."""

import json

import numpy as np
import pytest
from helpers import column, open_data, run, stories, train, write_jsonl, write_text

from model import IGNORE
from parts import scoring
from parts.scoring import evaluation_batches


def scored_targets(dataset, ranks=1, **settings):
    """How often each id is a target of validation."""
    counts = np.zeros(330, np.int64)
    for rank in range(ranks):
        for batch in evaluation_batches(open_data(dataset, rank, ranks, **settings), "val", None):
            counts += np.bincount(batch.targets[batch.targets != IGNORE], minlength=330)
    return counts


@pytest.mark.parametrize("kind", ["text", "conversations"])
def test_the_sample_is_the_same_for_any_batch_context_seed_and_ranks(dataset, tmp_path, kind):
    if kind == "text":
        source = write_text(tmp_path / "a.txt", stories(4000))
    else:
        source = write_jsonl(
            tmp_path / "a.jsonl", [{"prompt": tale[-9:], "completion": tale} for tale in stories(4000)]
        )
    run("prepare.py", input=source, out_dir=tmp_path / "data", tokenizer=dataset, val_fraction=0.45)
    expected = scored_targets(tmp_path / "data", block_size=128)
    assert 0.7 * scoring.VAL_TOKENS < expected.sum() <= scoring.VAL_TOKENS < open_data(tmp_path / "data").val[0].scored
    for settings in ({"block_size": 100, "batch_size": 7, "seed": 1}, {"block_size": 1500, "ranks": 3}):
        assert (scored_targets(tmp_path / "data", **settings) == expected).all()


def test_a_small_validation_split_is_scored_whole_as_evaluate_does(dataset, tmp_path):
    train(dataset, tmp_path, eval_iters="auto", batch_size=7)
    score = json.loads(run("evaluate.py", "--json", ckpt=tmp_path / "latest.pt").out)
    assert column(tmp_path, "val_loss")[-1] == pytest.approx(score["loss"], rel=1e-5)
