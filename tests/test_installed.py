"""wrenlm once installed: the command in any folder, and the library beside a user's own model.py and parts/."""

import json
import shutil

import pytest
from helpers import ROOT, TINY, column, flags, saved
from test_as_a_user import python_example, shell

from parts.checkpoint import load_model
from parts.generation import Generator
from parts.sampling import Sampling

pytestmark = pytest.mark.slow  # building downloads hatchling

EVERY_IMPORT = """
import model
import parts.errors
import variants.moe as moe

def late():
    from configurator import configure
    from parts import files
    return [model.__name__, parts.errors.__name__, moe.__name__, configure.__module__, files.__name__]
"""
NOTEBOOK = """
import json, sys

def import_my_own():
    import configurator, model, parts.errors, variants.moe
    assert configurator.OWNER == model.OWNER == parts.errors.OWNER == variants.moe.OWNER == "the user"

order, *names = sys.argv[1:]
if order == "before":
    import_my_own()
import wrenlm
from wrenlm.model import Transformer
from wrenlm.parts.mine import late

assert all(name.startswith("wrenlm.") for name in late())
samples = []
for name in names:
    generator = wrenlm.Generator(*wrenlm.load_model(name), wrenlm.Sampling(temperature=0.9), seed=3)
    assert isinstance(generator.model, Transformer)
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
    """A fork, with a file that imports in every way, installed from a git URL. pip builds the wheel on the way."""
    fork, site = tmp_path_factory.mktemp("fork"), tmp_path_factory.mktemp("site")
    for folder in ("parts", "extras", "variants", "config", "tools"):
        shutil.copytree(ROOT / folder, fork / folder)
    for file in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / ".gitignore"]:
        shutil.copy(file, fork)
    (fork / "parts" / "mine.py").write_text(EVERY_IMPORT)
    shell("git init -q && git add -A && git -c user.name=A -c user.email=a@example.com commit -qm Fork", fork)
    shell(f"python -m pip install -q --no-deps --target {site} git+{fork.as_uri()}", fork.parent)
    return site


def test_it_installs_one_name_that_is_light_to_import(site, users_folder):
    """The command imports the package first, and prepare.py needs no torch."""
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"wrenlm", "bin"}
    modules = shell(f"PYTHONPATH={site} python -c 'import sys, wrenlm; print(*sys.modules)'", users_folder).split()
    assert "wrenlm" in modules and "torch" not in modules


@pytest.mark.parametrize("order", ["before", "after"])
def test_the_library_and_a_users_modules_of_the_same_names_do_not_meet(site, users_folder, order):
    runs = [str(file.parent) for file in sorted(ROOT.glob("tests/format1_runs/*/latest.pt"))]  # variants and tokenizers
    printed = shell(f"PYTHONPATH={site} python notebook.py {order} {' '.join(runs)}", users_folder)
    assert runs and json.loads(printed) == [sample_in_this_checkout(name) for name in runs]


def test_every_command_works_in_any_folder(site, corpus, users_folder):
    (users_folder / "example.py").write_text(python_example("using.md", "import wrenlm"))
    settings = " ".join(flags(TINY | {"dataset": "stdlib", "out_dir": "out/mine", "gradient_accumulation_steps": 1}))
    for command in (
        f"{site}/bin/wrenlm prepare --input={corpus} --workers=2",
        "torchrun --standalone --local-addr=127.0.0.1 --nproc_per_node=2 "
        f"-m wrenlm train config/42M_classic.py {settings}",
        "python -m wrenlm export --ckpt=out/mine --out=hf",
        "python -m wrenlm sample --ckpt=hf",
        "python -m wrenlm evaluate --ckpt=out/mine",
        "python -m wrenlm plot out/mine",
        "python example.py",
    ):
        assert shell(f"PYTHONPATH={site} {command}", users_folder)
    out_dir = users_folder / "out" / "mine"
    assert saved(out_dir)["settings"]["variants"] == "classic" and column(out_dir, "step")[-1] == 12
