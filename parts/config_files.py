"""Running a config file: plain Python, whose top-level names are settings."""

import ast
import traceback
from pathlib import Path

from parts.errors import UserError


def read_config_file(name: str) -> dict[str, object]:
    # The repo's presets are found from any folder.
    path = next((p for p in (Path(name), Path(__file__).parents[1] / name) if p.is_file()), None)
    if path is None or path.suffix != ".py":
        raise UserError(f"{name} is not an existing .py config file. A setting is written --key=value.")
    namespace: dict[str, object] = {"__file__": str(path)}
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        exec(compile(tree, str(path), "exec"), namespace)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise UserError(f"{path}, line {line}: {type(error).__name__}: {error}") from None
    imported = {node.asname or node.name.split(".")[0] for node in ast.walk(tree) if isinstance(node, ast.alias)}
    return {k: v for k, v in namespace.items() if not (k.startswith("_") or k in imported or callable(v))}
