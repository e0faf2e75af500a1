import os
import re
import signal

# Set before torch is imported, here and in every process that the tests start.
os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "TOKENIZERS_PARALLELISM": "false"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of those processes compiles the whole repo again

# Under nohup these are ignored, and the processes that the tests signal would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)

import pytest  # noqa: E402
import torch  # noqa: E402

pytest.register_assert_rewrite("helpers")

from helpers import ROOT, STARTED, run, stories, train, write_jsonl, write_text  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Some tests of the core also try it with an extra, such as Muon. In a fork that has deleted that, they skip."""
    try:
        return (yield)
    except Exception as error:
        missing = re.search(r"(?:this needs |No module named ')extras[./]?(\w*)", str(error))
        if missing and not any(ROOT.glob(f"extras/{missing[1]}*")):
            pytest.skip(f"extras/{missing[1]} has been deleted")
        raise


@pytest.fixture(autouse=True)
def start_alike_and_leave_no_process_behind():
    torch.manual_seed(0)
    yield
    while STARTED:
        STARTED.pop().kill()


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def corpus(shared):
    return write_text(shared / "corpus.txt", stories(400))


@pytest.fixture(scope="session")
def dataset(shared, corpus):
    run("prepare.py", input=corpus, out_dir=shared / "data", vocab_size=330, val_fraction=0.1, shard_tokens=5000)
    return shared / "data"


@pytest.fixture(scope="session")
def char_dataset(shared):
    """One long document, and so no boundary token."""
    (shared / "long.txt").write_text("\n".join(stories(200)), "utf-8")
    run("prepare.py", input=shared / "long.txt", out_dir=shared / "chars", tokenizer="char", val_fraction=0.1)
    return shared / "chars"


@pytest.fixture(scope="session")
def domains(shared, dataset):
    kinds = {"stories": str, "code": str.upper, "maths": lambda text: text[::-1]}
    records = [{"text": style(text), "domain": name} for text in stories(80, 1) for name, style in kinds.items()]
    source = write_jsonl(shared / "domains.jsonl", records)
    run("prepare.py", input=source, out_dir=shared / "domains", tokenizer=dataset, domain_field="domain")
    return shared / "domains"


@pytest.fixture(scope="session")
def trained(shared, dataset):
    train(dataset, shared / "trained", max_iters=150, eval_interval=50, block_size=32, n_kv_head=1)
    return shared / "trained"
