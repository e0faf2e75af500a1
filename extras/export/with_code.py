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
sys.modules.update(dict.fromkeys(ours))  # as on a machine that lacks them
import torch, transformers
transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
with torch.no_grad():
    torch.save(model(torch.load(file)[None]).logits[0], file)
"""


def write(model: Transformer, variants: list[str], tokenizer: Tokenizer, dtype: str, path: Path) -> None:
    in_order = [module.__name__.rpartition(".")[2] for module in import_variants(variants)]
    config = {
        "architectures": ["WrenlmForCausalLM"],
        "model_type": "wrenlm",
        "auto_map": {"AutoConfig": f"{_WRAPPER}.WrenlmConfig", "AutoModelForCausalLM": f"{_WRAPPER}.WrenlmForCausalLM"},
        "variants": in_order,
        "settings": {key: getattr(model.config, key) for key in model_settings(variants)},
        "vocab_size": model.config.vocab_size,
        "max_position_embeddings": model.config.max_context,
        "tie_word_embeddings": True,  # leaves it to the wrapper which weights are tied, if any
    }
    # A weight with several names is stored under the first.
    aliases = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    weights = {f"model.{name}": tensor.clone() for name, tensor in model.state_dict().items() if name not in aliases}
    write_folder(path, config, weights, tokenizer, model.config.max_context, dtype)

    sources: dict[str, str] = {}
    for name in variants:
        _gather(f"variants.{name}", sources)
    wrapper = _with_relative_imports(_file_of(f"extras.export.{_WRAPPER}").read_text("utf-8"), sources)
    wrapper += "\n\nif False:  # transformers copies only the files that are named in this form\n"
    wrapper += "".join(f"    from .{name} import *\n" for name in sorted(sources))
    for name, source in (sources | {_WRAPPER: wrapper}).items():
        (path / f"{name}.py").write_text(source, "utf-8")


def _file_of(module: str) -> Path:
    return _ROOT / (module.replace(".", "/") + ".py")


def _gather(module: str, sources: dict[str, str]) -> str:
    """Put `module`, and all that it imports of this repo, into `sources`. Returns its name in the flat folder."""
    name = module.replace(".", "_")
    if name not in sources:
        sources[name] = ""  # in case it is imported again on the way
        sources[name] = _with_relative_imports(_file_of(module).read_text("utf-8"), sources)
    return name


def _with_relative_imports(source: str, sources: dict[str, str]) -> str:
    """Only the lines that import this repo's files change. In an installed wrenlm, they have its name in front."""

    def names_from_a_file(line: re.Match[str]) -> str:
        indent, module = line.groups()
        return f"{indent}from .{_gather(module, sources)} import" if _file_of(module).is_file() else line[0]

    def a_whole_file(line: re.Match[str]) -> str:
        indent, package, name, alias = line.groups()
        module = (f"{package}.{name}" if package else name).removeprefix("wrenlm.")
        is_ours = _file_of(module).is_file()
        return f"{indent}from . import {_gather(module, sources)} as {alias or name}" if is_ours else line[0]

    source = re.sub(r"(?m)^( *)from (?:wrenlm\.)?(\w[\w.]*) import", names_from_a_file, source)
    return re.sub(r"(?m)^( *)(?:from (\w[\w.]*) )?import (\w+)(?: as (\w+))?(?= *(?:#|$))", a_whole_file, source)


def logits_elsewhere(path: Path, tokens: Tensor) -> Tensor:  # (T,) -> (T, V)
    """What the folder computes in a fresh process that cannot import this repo."""
    ours = ["wrenlm", *(module.name for module in pkgutil.iter_modules([str(_ROOT)]) if module.name != "__main__")]
    with tempfile.TemporaryDirectory() as away:
        file = Path(away, "tensor.pt")
        torch.save(tokens, file)
        environment = os.environ | {"HF_MODULES_CACHE": away, "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-c", _OPEN_AND_RUN, str(path), str(file), *ours]
        process = subprocess.run(command, cwd=away, env=environment, capture_output=True, text=True, errors="replace")
        if process.returncode:
            reason = process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}"
            raise UserError(
                f"the export does not open away from this repo, so nothing was written ({reason}). "
                "The model may need nothing but installed packages and the .py files that it imports by name."
            )
        return torch.load(file)
