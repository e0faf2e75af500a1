"""A Hugging Face folder that carries the model's own code, for trust_remote_code=True."""

import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from extras.export.hf_folder import write_folder
from model import Transformer
from parts.assembly import import_variants, model_settings
from parts.errors import UserError
from parts.tokenizer import Tokenizer

_ROOT = Path(__file__).parents[2]
_WRAPPER = "modeling_wrenlm"
_OPEN_AND_RUN = """
import sys
folder, file, *ours = sys.argv[1:]
sys.modules.update(dict.fromkeys(ours))  # Importing this repo's modules now fails, as it would on another machine.
import torch, transformers
transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
with torch.no_grad():
    torch.save(model(torch.load(file)[None]).logits[0], file)
"""


def write(model: Transformer, variants: list[str], tokenizer: Tokenizer, dtype: str, path: Path) -> None:
    ordered_variants = [module.__name__.rpartition(".")[2] for module in import_variants(variants)]
    config = {
        "architectures": ["WrenlmForCausalLM"],
        "model_type": "wrenlm",
        "auto_map": {"AutoConfig": f"{_WRAPPER}.WrenlmConfig", "AutoModelForCausalLM": f"{_WRAPPER}.WrenlmForCausalLM"},
        "variants": ordered_variants,
        "settings": {key: getattr(model.config, key) for key in model_settings(variants)},
        "vocab_size": model.config.vocab_size,
        "max_position_embeddings": model.config.max_context,
        "tie_word_embeddings": True,  # This lets the wrapper decide which weights are tied, if any.
    }

    # A tied weight has several names, and is stored under the first.
    all_names = dict(model.named_parameters(remove_duplicate=False)).keys()
    aliases = all_names - dict(model.named_parameters()).keys()
    weights = {f"model.{name}": tensor.clone() for name, tensor in model.state_dict().items() if name not in aliases}
    write_folder(path, config, weights, tokenizer, model.config.max_context, dtype)

    # Copy the variants, the wrapper and every file of this repo that they import.
    sources: dict[str, str] = {}
    for name in variants:
        _collect_source(f"variants.{name}", sources)
    wrapper = _with_relative_imports(_file_of(f"extras.export.{_WRAPPER}").read_text("utf-8"), sources)
    wrapper += "\n\nif False:  # transformers copies only the files that are named in this form\n"
    wrapper += "".join(f"    from .{name} import *\n" for name in sorted(sources))
    for name, source in (sources | {_WRAPPER: wrapper}).items():
        (path / f"{name}.py").write_text(source, "utf-8")


def _file_of(module: str) -> Path:
    return _ROOT / (module.replace(".", "/") + ".py")


def _collect_source(module: str, sources: dict[str, str]) -> str:
    """Add `module` and every file of this repo that it imports to `sources`. Return its name in the flat folder."""
    name = module.replace(".", "_")
    if name not in sources:
        sources[name] = ""  # This placeholder stops a circular import from recursing forever.
        sources[name] = _with_relative_imports(_file_of(module).read_text("utf-8"), sources)
    return name


def _with_relative_imports(source: str, sources: dict[str, str]) -> str:
    """Make the imports of this repo's files relative, and add those files to `sources`.

    In an installed wrenlm, these imports have "wrenlm." in front.
    """

    def rewrite_from_import(line: re.Match[str]) -> str:
        indent, module = line.groups()
        if not _file_of(module).is_file():
            return line[0]
        return f"{indent}from .{_collect_source(module, sources)} import"

    def rewrite_module_import(line: re.Match[str]) -> str:
        indent, package, name, alias = line.groups()
        module = f"{package}.{name}" if package else name
        module = module.removeprefix("wrenlm.")
        if not _file_of(module).is_file():
            return line[0]
        return f"{indent}from . import {_collect_source(module, sources)} as {alias or name}"

    from_import = r"(?m)^( *)from (?:wrenlm\.)?(\w[\w.]*) import"  # as in `from parts.file import name`
    module_import = r"(?m)^( *)(?:from (\w[\w.]*) )?import (\w+)(?: as (\w+))?(?= *(?:#|$))"  # `from parts import file`
    source = re.sub(from_import, rewrite_from_import, source)
    return re.sub(module_import, rewrite_module_import, source)


def logits_in_fresh_process(path: Path, tokens: Tensor) -> Tensor:  # (T,) -> (T, V)
    """Return the logits that the exported folder gives in a fresh process, which cannot import this repo."""
    repo_modules = [module.name for module in pkgutil.iter_modules([str(_ROOT)]) if module.name != "__main__"]
    with tempfile.TemporaryDirectory() as tmp:
        # The process reads the tokens from this file, and overwrites it with the logits.
        file = Path(tmp, "tensor.pt")
        torch.save(tokens, file)
        environment = os.environ | {"HF_MODULES_CACHE": tmp, "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-c", _OPEN_AND_RUN, str(path), str(file), "wrenlm", *repo_modules]
        process = subprocess.run(command, cwd=tmp, env=environment, capture_output=True, text=True, errors="replace")
        if process.returncode:
            reason = process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}"
            raise UserError(
                f"the export cannot be loaded outside this repo, so nothing was written ({reason}). "
                "Make the model depend only on installed packages and on .py files that it imports by name."
            )
        return torch.load(file)
