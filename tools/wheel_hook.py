"""What `pip install` takes: the flat checkout as one package, so that it meets nobody else's model.py or parts/.

Each file is copied into wrenlm/, and its imports of our own modules get that prefix. A module that is named in a
string does not, so build such a name from a package's `__name__`.
"""

import re
import shutil
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_FOLDERS = ("parts", "extras", "variants", "config")


def _with_prefix(source: str, modules: list[str]) -> str:
    ours = "|".join(map(re.escape, modules))
    source = re.sub(rf"(?m)^( *)from ((?:{ours})\b[\w.]*) import ", r"\1from wrenlm.\2 import ", source)
    return re.sub(rf"(?m)^( *)import ({ours})\b", r"\1from wrenlm import \2; import wrenlm.\2", source)


class Package(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self.staging = tempfile.TemporaryDirectory()  # removed when the build is over
        root, package = Path(self.root), Path(self.staging.name)
        for file in root.glob("*.py"):
            shutil.copyfile(file, package / file.name)
        for folder in _FOLDERS:
            shutil.copytree(root / folder, package / folder, copy_function=shutil.copyfile)
        modules = [path.stem for path in package.iterdir()]
        for file in package.rglob("*.py"):
            file.write_bytes(_with_prefix(file.read_text("utf-8"), modules).encode())
        shutil.copyfile(root / "tools" / "library.py", package / "__init__.py")
        build_data["force_include"][str(package)] = "wrenlm"
