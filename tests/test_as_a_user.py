"""The README's and the manual's own examples."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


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


def python_example(page, with_words):
    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    return next(example for example in examples if with_words in example)


@pytest.mark.slow
def test_the_readmes_commands(fork, corpus):
    shutil.copy(corpus, fork / "my_text.txt")
    commands = re.findall(r"^python .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(commands) >= 6
    for command in [*commands, "python prepare.py && python train.py && python sample.py"]:
        assert shell(command.replace("train.py", "train.py --stop_after=30"), fork).strip()
    (fork / "example.py").write_text(python_example("using.md", "Generator"))
    assert shell("python example.py", fork)


@pytest.mark.slow
def test_the_manuals_variant_is_found_and_passes(fork):
    (fork / "variants" / "smear.py").write_text(python_example("code.md", "class Smear"))
    shell("python -m pytest -q tests/test_variants.py -k 'smear and not classic'", fork)  # fails too if none is found


def test_links_between_the_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
            headings = re.findall("^#+ (.*)", (page.parent / target).read_text(errors="ignore"), re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, target)


@pytest.mark.slow
def test_the_tour_runs_from_text_to_an_attention_picture(fork, corpus):
    tour = fork / "docs" / "tour.py"
    source = tour.read_text().replace('TEXT = ""', f"TEXT = {str(corpus)!r}")
    checks = "assert weights.shape == (len(ids), len(ids)) and torch.allclose(weights.sum(1), torch.ones(len(ids)))\n"
    tour.write_text(source + checks)
    assert "def volume(width," in shell("MPLBACKEND=agg python -m docs.tour", fork)
    for name in ("loss.png", "attention.png"):
        assert (fork / "out" / "tour" / name).read_bytes().startswith(b"\x89PNG")
