"""The README's and the manual's own examples, and the installed command."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, TINY, column, flags, saved


@pytest.fixture
def fork(tmp_path):
    def unwanted(folder, names):
        return [name for name in names if folder == str(ROOT) and (name[0] == "." or name in ("data", "out"))]

    return shutil.copytree(str(ROOT), tmp_path / "fork", ignore=unwanted)


def shell(command, cwd):
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def python_example(page):
    return re.search(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)[1]


@pytest.mark.slow
def test_the_readmes_commands(fork, corpus):
    shutil.copy(corpus, fork / "my_text.txt")
    commands = re.findall(r"^python .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(commands) >= 6
    for command in [*commands, "python prepare.py && python train.py && python sample.py"]:
        assert shell(command.replace("train.py", "train.py --stop_after=30"), fork).strip()
    (fork / "example.py").write_text(python_example("sampling.md"))
    assert shell("python example.py", fork)


@pytest.mark.slow
def test_the_manuals_variant_is_found_and_passes(fork):
    (fork / "variants" / "smear.py").write_text(python_example("variants.md"))
    assert "7 passed" in shell("python -m pytest -q tests/test_variants.py -k 'smear and not classic'", fork)


def test_links_between_the_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
            headings = re.findall("^#+ (.*)", (page.parent / target).read_text(errors="ignore"), re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, target)


@pytest.mark.slow
def test_the_wheel_installs_one_name_and_works_in_any_folder(fork, corpus, tmp_path):
    shell(f"python -m pip wheel -q --no-deps -w {tmp_path} .", fork)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"wrenlm"}
    shell(f"python -m pip install -q --no-deps --target site {wheel}", tmp_path)
    (tmp_path / "model.py").write_text("raise SystemExit('a file of the user must not be imported')")
    settings = " ".join(flags(TINY | {"dataset": "stdlib", "out_dir": "run", "gradient_accumulation_steps": 1}))
    for command in (
        f"site/bin/wrenlm prepare --input={corpus} --workers=2",
        "torchrun --standalone --local-addr=127.0.0.1 --nproc_per_node=2 "
        f"-m wrenlm train config/42M_classic.py {settings}",
        "python -m wrenlm sample --ckpt=run",
        "site/bin/wrenlm evaluate --ckpt=run",
        "site/bin/wrenlm export --ckpt=run --out=hf",
        "site/bin/wrenlm plot run",
    ):
        assert shell(f"PYTHONPATH={tmp_path / 'site'} {command}", tmp_path)
    assert saved(tmp_path / "run")["settings"]["variants"] == "classic" and column(tmp_path / "run", "step")[-1] == 12
