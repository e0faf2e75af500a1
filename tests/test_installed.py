"""wrenlm once installed: the command in any folder, and the library beside a user's own model.py and parts/."""

import json
import shutil
import zipfile

import pytest
from helpers import ROOT, TINY, column, flags, run, saved
from test_as_a_user import fork, python_example, shell  # noqa: F401

from parts.checkpoint import load_model
from parts.generation import Generator
from parts.sampling import Sampling

NOTEBOOK = """
import json, sys

def import_my_own():
    import configurator, model, parts.errors, variants.moe
    assert configurator.OWNER == model.OWNER == parts.errors.OWNER == variants.moe.OWNER == "the user"

order, *names = sys.argv[1:]
if order == "before":
    import_my_own()
import wrenlm

samples = []
for name in names:
    generator = wrenlm.Generator(*wrenlm.load_model(name), wrenlm.Sampling(temperature=0.9), seed=3)
    generator.ingest("The")
    samples.append([texts[0] for texts in generator.stream(8, stop_at_end=False)])
import_my_own()
print(json.dumps(samples))
"""


def sample_in_this_checkout(name):
    generator = Generator(*load_model(str(name)), Sampling(temperature=0.9), seed=3)
    generator.ingest("The")
    return [texts[0] for texts in generator.stream(8, stop_at_end=False)]


@pytest.fixture
def users_folder(tmp_path):
    """It has files with the same names as ours."""
    folder = tmp_path / "notebooks"
    for name in ("model", "configurator", "parts/__init__", "parts/errors", "variants/__init__", "variants/moe"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text("OWNER = 'the user'")
    (folder / "notebook.py").write_text(NOTEBOOK)
    return folder


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel's layout, without the download that building it needs."""
    package = tmp_path_factory.mktemp("site") / "wrenlm"
    for folder in ("parts", "variants"):
        shutil.copytree(ROOT / folder, package / folder)
    for file in ROOT.glob("*.py"):
        shutil.copy(file, package)
    shutil.copy(ROOT / "parts" / "library.py", package / "__init__.py")
    return package.parent


@pytest.fixture(scope="module")
def models(trained, tmp_path_factory):
    """Between them they need all that is imported late: each variant, each tokenizer and Hugging Face's layout."""
    exported = tmp_path_factory.mktemp("exported") / "hf"
    run("export.py", ckpt=trained, out=exported)
    return [exported, *(file.parent for file in sorted(ROOT.glob("tests/format1_runs/*/latest.pt")))]


@pytest.mark.parametrize("order", ["before", "after"])
def test_the_library_and_a_users_modules_of_the_same_names_do_not_meet(site, users_folder, models, order):
    printed = shell(f"PYTHONPATH={site} python notebook.py {order} {' '.join(map(str, models))}", users_folder)
    assert json.loads(printed) == [sample_in_this_checkout(name) for name in models]


def test_importing_the_library_alone_is_light(site, users_folder):
    """The command imports it first, and a script may have settings to make before torch starts."""
    modules = shell(f"PYTHONPATH={site} python -c 'import sys, wrenlm; print(*sys.modules)'", users_folder).split()
    assert "wrenlm" in modules and "torch" not in modules


@pytest.mark.slow
def test_the_wheel_installs_one_name_and_works_in_any_folder(fork, corpus, users_folder, tmp_path):  # noqa: F811
    shell(f"python -m pip wheel -q --no-deps -w {tmp_path} .", fork)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"wrenlm"}
    shell(f"python -m pip install -q --no-deps --target site {wheel}", users_folder)
    (users_folder / "example.py").write_text(python_example("installing.md"))
    settings = " ".join(flags(TINY | {"dataset": "stdlib", "out_dir": "out/mine", "gradient_accumulation_steps": 1}))
    for command in (
        f"site/bin/wrenlm prepare --input={corpus} --workers=2",
        "torchrun --standalone --local-addr=127.0.0.1 --nproc_per_node=2 "
        f"-m wrenlm train config/42M_classic.py {settings}",
        "python -m wrenlm sample --ckpt=out/mine",
        "site/bin/wrenlm evaluate --ckpt=out/mine",
        "site/bin/wrenlm export --ckpt=out/mine --out=hf",
        "site/bin/wrenlm plot out/mine",
        "python example.py",
        "python notebook.py before out/mine hf",
    ):
        assert shell(f"PYTHONPATH={users_folder / 'site'} {command}", users_folder)
    out_dir = users_folder / "out" / "mine"
    assert saved(out_dir)["settings"]["variants"] == "classic" and column(out_dir, "step")[-1] == 12
