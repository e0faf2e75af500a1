import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_run, column, metrics, open_data, train

from parts.batches import _shuffled
from parts.errors import UserError
from parts.scoring import evaluation_batches


def opened(dataset, rank=0, size=1, **settings):
    return open_data(dataset, rank, size, **{"block_size": 16, "batch_size": 7} | settings)


def rows(data, steps):
    batches = [batch for step in steps for batch in data.read_step(step)]
    assert all(torch.equal(batch.tokens[:, 1:], batch.targets[:, :-1]) for batch in batches)
    return [tuple(row) for b in batches for row in torch.cat([b.tokens, b.targets[:, -1:]], dim=1).tolist()]


def shares(data, steps):
    sources = torch.cat([batch.sources for step in steps for batch in data.read_step(step)])
    return (sources.bincount(minlength=len(data.sources)) / len(sources)).tolist()


@pytest.mark.parametrize("size", [1, 2, 3, 17, 4096, 4097, 10_001])
def test_the_order_is_a_permutation(size):
    order = np.concatenate([_shuffled(size, "key", block) for block in range(-(-size // 4096))])
    assert sorted(order) == list(range(size))
    assert size < 100 or abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


@pytest.mark.parametrize("stride", [16, 5])
def test_an_epoch_is_every_window_once_across_shards_and_the_next_has_a_new_order(dataset, stride):
    ids = [*np.concatenate([np.fromfile(path, "<u2") for path in sorted(dataset.glob("train_*"))]).tolist(), 1]
    windows = [tuple(ids[start : start + 17]) for start in range(0, len(ids) - 16, stride)]
    data = opened(dataset, stride=stride, epochs=2)
    seen, count = rows(data, range(data.cfg.max_iters)), len(windows)
    assert sorted(seen[:count]) == sorted(seen[count : 2 * count]) == sorted(windows) and len(seen) < 2 * count + 7
    assert seen[:count] != seen[count : 2 * count]


def test_shifted_windows_are_cut_elsewhere_in_each_epoch_and_still_cover_the_text(dataset):
    ids = np.concatenate([np.fromfile(path, "<u2") for path in sorted(dataset.glob("train_*"))]).tolist()
    data, shifts = opened(dataset, shift_windows=True), []
    count = data.windows[0]
    for epoch in range(4):
        seen = set(map(tuple, data.draw(0, epoch * count, (epoch + 1) * count, np.ones(count, bool)).tolist()))
        cuts = [{tuple(ids[at : at + 17]) for at in range(shift, len(ids) - 32, 16)} for shift in range(16)]
        shifts += [shift for shift, windows in enumerate(cuts) if windows <= seen]
    assert shifts[0] == 0 and len(shifts) == len(set(shifts)) == 4


@pytest.mark.parametrize("size", [2, 3, 7])
def test_a_batch_depends_on_seed_and_step_alone(domains, size):
    whole = rows(opened(domains), [9])
    assert sorted(row for rank in range(size) for row in rows(opened(domains, rank, size), [9])) == sorted(whole)
    assert rows(opened(domains), range(10))[-7:] == whole != rows(opened(domains, seed=1), [9])


def test_weights_are_shares_of_tokens(dataset, domains):
    data = opened({str(dataset): 7, f"{domains}:code": 2.5, f"{domains}:maths": 0.5})
    assert shares(data, range(100)) == pytest.approx([0.7, 0.25, 0.05], abs=0.002)
    assert shares(opened({str(dataset): 0, f"{domains}:code": 1}), range(5)) == [0, 1]


def test_the_example_curriculum_changes_the_mix_at_its_boundaries(domains, tmp_path):
    stages = {}
    exec((Path(__file__).parents[1] / "config" / "curriculum.py").read_text(), stages)
    data = opened(domains, curriculum=stages["curriculum"], max_iters=20, batch_size=10)
    for step, stage in enumerate([0] * 4 + [1] * 6 + [2] * 6 + [3] * 4):
        assert shares(data, [step]) == pytest.approx(
            [stages["curriculum"][stage][1].get(s.domain, 0) for s in data.sources]
        )
    for name, stop in (("whole", 0), ("parts", 5), ("parts", 0)):
        process = train(domains, tmp_path / name, "config/curriculum.py", max_iters=10, stop_after=stop)
    assert column(tmp_path / "parts", "stage") == [0, 0, 1, 1, 1, 2, 2, 2, 3, 3] and process.err.count("epochs") == 3
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    last = metrics(tmp_path / "parts")[-1]
    overall = sum(
        last[f"val_loss/{domains}:{name}"] * w for name, w in (("stories", 0.51), ("code", 0.27), ("maths", 0.22))
    )
    assert last["val_loss"] == pytest.approx(overall)


def test_a_name_that_could_mean_two_datasets_is_refused(dataset, domains, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(dataset, "code")
    shutil.copytree(domains, "data/code")
    with pytest.raises(UserError, match="could be ./code or data/code"):
        opened("code")
    assert len(opened("./code").sources) == 1
    shutil.rmtree("data/code")
    assert shares(opened({"code": 1, str(domains): 0}), [0]) == [1, 0, 0, 0]  # the dataset, not the domain


def test_the_tokenizers_file_counts_for_more_than_what_meta_json_says_of_it(char_dataset, tmp_path):
    copy = shutil.copytree(char_dataset, tmp_path / "data")
    meta = json.loads((copy / "meta.json").read_text())
    (copy / "meta.json").write_text(json.dumps(meta | {"vocab_size": meta["vocab_size"] + 5}))
    assert opened(copy).tokenizer.vocab_size == meta["vocab_size"]

    (copy / "meta.json").write_text(json.dumps(meta))
    characters = copy / "characters.json"
    characters.write_text(characters.read_text().replace("T", "#"))
    with pytest.raises(UserError, match="not the one that made its shards"):
        opened(copy)


def test_bad_blends_are_refused(dataset, char_dataset, domains):
    for blend, settings, message in [
        ({str(dataset): 1, str(char_dataset): 1}, {}, "different tokenizers"),
        ({str(dataset): -1, str(domains): 2}, {}, "not negative"),
        ({str(dataset): 0}, {}, "all zero"),
        (f"{domains}:poems", {}, "no domain poems"),
        (domains, {"curriculum": [(1, {"poems": 1})]}, "no source poems"),
        (domains, {"curriculum": [(0.5, {"code": 1})]}, "exactly 1"),
        (domains, {"curriculum": [0.5]}, "exactly 1"),
    ]:
        with pytest.raises(UserError, match=message):
            opened(blend, **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
def test_ten_billion_tokens_are_neither_read_at_the_start_nor_kept_in_memory(dataset, tmp_path):
    folder = shutil.copytree(dataset, tmp_path / "huge")
    meta = json.loads((folder / "meta.json").read_text())
    of_zeros = zlib.crc32(bytes(2 * 10**8))
    for number in range(100, 200):
        name, crc32 = f"train_{number:05d}.bin", of_zeros if number >= 198 else 0  # reading an older one would fail
        meta["shards"].append({"file": name, "split": "train", "domain": "", "tokens": 10**8, "crc32": crc32})
        with open(folder / name, "wb") as file:
            file.truncate(2 * 10**8)
        os.utime(folder / name, (0, 2**31 - 1000 + number))
    (folder / "meta.json").write_text(json.dumps(meta))

    def resident_megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6

    before, data = resident_megabytes(), opened(folder, block_size=256, batch_size=64)
    for step in range(0, 500_000, 25_000):
        data.read_step(step)
    assert data.windows[0] > 10**10 // 256 and resident_megabytes() - before < 30
    os.utime(folder / "train_00150.bin", (0, 2**31 - 1))  # as if it had been written to
    with pytest.raises(UserError, match="train_00150.bin is damaged"):
        opened(folder)


def test_evaluation_tells_the_model_each_rows_source(domains):
    batches = [batch for split in ("val", "train") for batch in evaluation_batches(opened(domains), split, 3)]
    seen = [source for batch in batches for source in batch.sources.tolist()]
    assert seen == [0, 1, 2] * 2
