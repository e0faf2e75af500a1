"""Write a model for other tools: Hugging Face transformers, llama.cpp and Ollama, or llama2.c.

python export.py --ckpt=out/mine --format=hf|gguf|llama2c --out=PATH
"""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from configurator import configure
from extras.export import gguf_file, hf_folder, llama2c_file, with_code
from extras.export.card import model_card
from extras.export.common import Export, refuse
from extras.export.reference import Proof, Reference
from extras.huggingface.architecture import Architecture
from extras.huggingface.weights import Weights, expected_shape, stacks, to_hf
from model import Transformer
from parts.assembly import import_variants, variant_names
from parts.checkpoint import model_of, open_checkpoint
from parts.errors import UserError, command, import_optional, note, quoted, run_script
from parts.tokenizer import Tokenizer, load_tokenizer

_FORMATS = {"hf": hf_folder, "gguf": gguf_file, "llama2c": llama2c_file}
# In a Hugging Face folder, each of these would change the model that is loaded.
_READ_BY_LOADERS = ["tokenizer.model", "wrenlm_tokenizer.json", "chat_template.jinja", "special_tokens_map.json"]
_READ_BY_LOADERS += ["added_tokens.json", "adapter_config.json", "model.safetensors.index.json"]


@dataclass
class Settings:
    ckpt: str = "out/stdlib"  # a run folder, a .pt file, or a Hugging Face name or folder
    format: Literal["hf", "gguf", "llama2c"] = "hf"  # for transformers, llama.cpp or llama2.c's run.c
    out: str = ""  # a folder for hf, otherwise a file; gguf also writes NAME.Modelfile, and llama2c NAME.tokenizer.bin
    dtype: Literal["f32", "f16", "q8_0"] = "f32"  # of the weights; f16 is for hf and gguf, q8_0 for gguf
    with_code: bool = False  # for hf: put model.py and the variants in the folder, so that any model can be exported
    ollama: bool = True  # a gguf must run in Ollama too, and gets a Modelfile; False is for llama.cpp alone
    allow_changed_model: bool = False  # use the weights although this code computes other logits from them
    overwrite: bool = False  # replace files that have this export's names; never a run's or a dataset's

    def __post_init__(self) -> None:
        if not self.out:
            raise ValueError("say where the export goes, with --out=PATH")
        if self.with_code and self.format != "hf":
            raise ValueError("only --format=hf can carry code")


def _merge_variants(model: Transformer, variants: str) -> list[str]:
    """Those that have a `merge` go into the plain weights. Returns those that the logits still need."""
    needed = []
    for name in variant_names(variants):
        (module,) = import_variants(name)
        if getattr(module, "TRAINING_ONLY", False):
            note(f"leaving out {name}, which only training uses")
        elif hasattr(module, "merge"):
            module.merge(model)
            note(f"merged {name} into the weights")
        else:
            needed.append(name)
    return needed


def _architecture(model: Transformer, variants: str, target: str) -> Architecture:
    architecture = Architecture.of(model.config, is_gpt2="classic" in variant_names(variants))
    if target != "hf" and architecture.window >= model.config.block_size:  # it reaches as far as training did
        architecture.max_context = min(architecture.max_context, architecture.window)
    if architecture.window >= architecture.max_context:
        architecture.window = 0
    if architecture.is_gpt2:
        unsupported = {
            "n_kv_head": architecture.n_kv_head != architecture.n_head,
            "head_dim": not architecture.has_usual_head_dim,
            "a sliding window": architecture.window,
            "qk_norm": architecture.qk_norm,
        }
        refuse(f"{target}, for the variant classic,", unsupported)
    return architecture


def _weights(model: Transformer, architecture: Architecture, target: str) -> Weights:
    """Under Hugging Face's names; refused unless they are all that the logits need."""
    weights = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("extra_losses.")}
    expected = {name for name, _ in stacks(architecture)} | {"head.weight"}
    for name in sorted(expected | weights.keys()):
        refuse(target, {f"weights added to model.py, such as {name}": name not in expected})
        is_changed = name not in weights or weights[name].shape != expected_shape(name, architecture)
        refuse(target, {f"the removal of {name} from model.py, or a change of its shape": is_changed})
    return to_hf(weights, architecture)


def _proof(cfg: Settings, model: Transformer, context: int) -> Proof:
    """What rounding the weights costs is measured on a sample that the model writes."""
    return Proof(model, context, sample_length=0 if cfg.dtype == "f32" else 128)


def _write_as_known_architecture(
    cfg: Settings, model: Transformer, tokenizer: Tokenizer, variants: str, path: Path
) -> str:
    """Returns a sentence on how close the written files are to the model."""
    architecture = _architecture(model, variants, cfg.format)
    proof = _proof(cfg, model, architecture.max_context)
    needed = _merge_variants(model, variants)
    refuse(cfg.format, {f"the variant {name}": name != "classic" for name in needed})
    export = Export(architecture, _weights(model, architecture, cfg.format), tokenizer, cfg.dtype)
    proof.check_code(model, Reference(architecture, export.weights))
    _FORMATS[cfg.format].write(export, path)
    if cfg.format == "gguf" and cfg.ollama:
        gguf_file.write_modelfile(export, path)
    written = _FORMATS[cfg.format].read(path)
    # llama.cpp has only the tanh form of GELU, which is about as far from the exact one as f16 is from f32.
    approximates = cfg.dtype == "f32" and written.architecture.exact_gelu != architecture.exact_gelu
    return proof.check_logits(written.logits(proof.tokens), "f16" if approximates else cfg.dtype)


def _write_with_code(cfg: Settings, model: Transformer, tokenizer: Tokenizer, variants: str, path: Path) -> str:
    import_optional("transformers", "--with_code")
    proof = _proof(cfg, model, model.config.max_context)
    with_code.write(model, _merge_variants(model, variants), tokenizer, cfg.dtype, path)
    return proof.check_logits(with_code.logits_elsewhere(path, proof.tokens), cfg.dtype)


def _is_a_runs_or_datasets(target: Path, out: Path) -> bool:
    """An export may lie in such a folder too: it has a suffix that their own files lack, or a folder to itself."""
    if target.suffix in (".gguf", ".Modelfile"):
        return False
    in_dataset = any((target.parent / mark).exists() for mark in ("meta.json", "train.bin"))
    if in_dataset or target.suffix == ".pt" or re.fullmatch(r"data\d+\.bin|(.*_)?(train|val)(_.*)?\.bin", target.name):
        return True
    if target.suffix == ".py" and (target.parent / "train.py").exists():  # the code that a run needs to open
        return True
    runs = [folder for folder in target.parents if (folder / "latest.pt").exists() or (folder / "best.pt").exists()]
    return any(target.is_relative_to(run / "code") or (target == out and out.suffix != ".bin") for run in runs)


def _move_in(staging: Path, out: Path, overwrite: bool) -> None:
    moves = {out.parent / file.relative_to(staging): file for file in sorted(staging.rglob("*")) if file.is_file()}
    for stray in {out / name for name in _READ_BY_LOADERS} - moves.keys():
        if stray.exists():
            raise UserError(f"{stray} exists, and would be read with the export. Move it, or choose another --out.")
    for target in filter(os.path.lexists, moves):
        if target.is_dir() or _is_a_runs_or_datasets(target, out):
            raise UserError(f"{target} is a folder, or a run's or a dataset's file. Choose another --out.")
        if not overwrite:
            raise UserError(f"{target} exists. Choose another --out, or replace it with --overwrite.")
    for target, file in moves.items():
        target.parent.mkdir(exist_ok=True)
        os.replace(file, target)
        print(target)


def _next_step(cfg: Settings, out: Path) -> str:
    out = out.relative_to(Path.cwd()) if out.is_relative_to(Path.cwd()) else out
    if cfg.with_code:
        return f"transformers.AutoModelForCausalLM.from_pretrained({str(out)!r}, trust_remote_code=True)"
    if cfg.format == "gguf":
        return quoted("llama-completion", "-m", str(out), "-p", "Once")
    if cfg.format == "llama2c":
        return quoted(os.path.join(".", "run"), str(out), "-z", str(out.with_suffix(".tokenizer.bin")))
    return command("sample", f"--ckpt={out}")


def main() -> None:
    cfg = configure(Settings)
    out = Path(cfg.out).expanduser().resolve()
    if cfg.format != "hf" and out.is_dir():
        out /= "model.gguf" if cfg.format == "gguf" else "model.bin"
    if cfg.format == "hf" and out.is_file():
        raise UserError(f"{out} exists, and --format=hf writes a folder. Choose another --out.")

    saved = open_checkpoint(cfg.ckpt)
    model, tokenizer = model_of(saved, cfg.allow_changed_model), load_tokenizer(**saved["tokenizer"])
    del saved["model"]  # the model has a copy
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export", dir=out.parent) as staging:  # so a failure leaves nothing
        path = Path(staging, out.name)
        write = _write_with_code if cfg.with_code else _write_as_known_architecture
        closeness = write(cfg, model, tokenizer, saved["settings"]["variants"], path)
        if cfg.format == "hf":
            (path / "README.md").write_text(model_card(out.name, saved, model, tokenizer, cfg.with_code), "utf-8")
        _move_in(Path(staging), out, cfg.overwrite)
    note(closeness)
    note(f"to try it: {_next_step(cfg, out)}")


if __name__ == "__main__":
    run_script(main)
