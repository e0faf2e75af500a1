"""The repo's imports, wherever in a file they stand: no cycle, and one way between the rooms."""

import ast
from graphlib import TopologicalSorter

import pytest
from helpers import ROOT

# A file may use its own level and those below it. The files that lie loose in parts/ serve every level.
LEVELS = [{"interop"}, {"data"}, {"tokenizers", "text"}]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def names_imported(path):
    """But for train.py's Settings, which the parts name as a type and never load."""
    source = path.read_text().replace("if TYPE_CHECKING:\n    from train import Settings\n", "")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}, line {node.lineno}: name the module in full"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """Each module of the repo, and those of the repo that it imports."""
    patterns = ("*.py", "parts/**/*.py", "variants/*.py")
    files = {module_name(path): path for pattern in patterns for path in ROOT.glob(pattern)}
    return {name: set(names_imported(path)) & files.keys() for name, path in files.items()}


def room_of(module):
    folder = ROOT.joinpath(*module.split(".")[:2])
    return folder.name if module.startswith("parts.") and folder.is_dir() else None


def reached_from(module, imports):
    """Every module that `module` leads to, with a chain of imports that gets there."""
    chains, waiting = {module: module}, [module]
    while waiting:
        importer = waiting.pop(0)
        for name in sorted(imports[importer] - chains.keys()):
            chains[name] = f"{chains[importer]} -> {name}"
            waiting.append(name)
    return chains


def test_there_is_no_cycle_of_files_or_of_rooms(imports):
    TopologicalSorter(imports).prepare()  # raises an error that names the cycle
    rooms = {}
    for module in filter(room_of, imports):
        others = set(map(room_of, reached_from(module, imports))) - {None, room_of(module)}
        rooms.setdefault(room_of(module), set()).update(others)
    TopologicalSorter(rooms).prepare()


def test_no_room_leads_to_one_above_it(imports):
    level = {room: number for number, rooms in enumerate(LEVELS) for room in rooms}
    assert set(map(room_of, imports)) - {None} == level.keys(), "give each room its place in LEVELS"
    for module in filter(room_of, imports):
        for reached, chain in reached_from(module, imports).items():
            assert room_of(reached) is None or level[room_of(reached)] >= level[room_of(module)], chain


def test_scripts_are_at_the_top_and_the_model_is_at_the_bottom(imports):
    scripts = {path.stem for path in ROOT.glob("*.py") if "run_script(" in path.read_text()}
    assert "train" in scripts and not imports["model"]
    assert not {name: used & scripts for name, used in imports.items() if used & scripts}
