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
from extras.export.reference import LogitCheck, Reference
from extras.huggingface.architecture import Architecture
from extras.huggingface.weights import Weights, expected_shape, tensor_names, to_hf
from model import Transformer
from parts.assembly import import_variants, variant_names
from parts.checkpoint import model_of, open_checkpoint
from parts.errors import UserError, command, import_optional, note, quoted, run_script
from parts.tokenizer import Tokenizer, load_tokenizer

_FORMATS = {"hf": hf_folder, "gguf": gguf_file, "llama2c": llama2c_file}
# If one of these files were left in a Hugging Face folder, it would change the model that is loaded.
_READ_BY_LOADERS = ["tokenizer.model", "wrenlm_tokenizer.json", "chat_template.jinja", "special_tokens_map.json"]
_READ_BY_LOADERS += ["added_tokens.json", "adapter_config.json", "model.safetensors.index.json"]


@dataclass
class Settings:
    ckpt: str = "out/stdlib"  # a run folder, a .pt file, or a Hugging Face name or folder
    format: Literal["hf", "gguf", "llama2c"] = "hf"  # for transformers, llama.cpp or llama2.c's run.c
    out: str = ""  # a folder for hf, otherwise a file; gguf also writes NAME.Modelfile, and llama2c NAME.tokenizer.bin
    dtype: Literal["f32", "f16", "q8_0"] = "f32"  # precision of the weights; f16 is for hf and gguf, q8_0 for gguf
    with_code: bool = False  # for hf: put model.py and the variants in the folder, so that any model can be exported
    ollama: bool = True  # for gguf: write a Modelfile and refuse what Ollama cannot run; False is for llama.cpp alone
    allow_changed_model: bool = False  # use the weights although this code computes other logits from them
    overwrite: bool = False  # replace existing files of the same names, unless they belong to a run or a dataset

    def __post_init__(self) -> None:
        if not self.out:
            raise ValueError("say where the export goes, with --out=PATH")
        if self.with_code and self.format != "hf":
            raise ValueError("--with_code needs --format=hf")


def _merge_variants(model: Transformer, variants: str) -> list[str]:
    """Merge each variant that has a `merge` into the plain weights. Return the variants that the logits still need."""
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


def _export_architecture(model: Transformer, variants: str, target: str) -> Architecture:
    architecture = Architecture.of(model.config, is_gpt2="classic" in variant_names(variants))

    # Only hf can store a sliding window. If the window covers the training context, shorten the context to fit it.
    if target != "hf" and architecture.window >= model.config.block_size:
        architecture.max_context = min(architecture.max_context, architecture.window)
    # A window that covers the whole context has no effect.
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


def _export_weights(model: Transformer, architecture: Architecture, target: str) -> Weights:
    """Return the weights under Hugging Face's names. Refuse the model if a weight was added, removed or reshaped."""
    weights = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("extra_losses.")}
    expected = {name for name, _ in tensor_names(architecture)} | {"head.weight"}
    for name in sorted(expected | weights.keys()):
        refuse(target, {f"weights added to model.py, such as {name}": name not in expected})
        is_changed = name not in weights or weights[name].shape != expected_shape(name, architecture)
        refuse(target, {f"the removal of {name} from model.py, or a change of its shape": is_changed})
    return to_hf(weights, architecture)


def _make_check(cfg: Settings, model: Transformer, context: int) -> LogitCheck:
    """For f16 and q8_0, the model also samples a text, on which the loss from rounding the weights is measured."""
    sample_length = 0 if cfg.dtype == "f32" else 128
    return LogitCheck(model, context, sample_length=sample_length)


def _write_as_known_architecture(
    cfg: Settings, model: Transformer, tokenizer: Tokenizer, variants: str, path: Path
) -> str:
    """Write and verify the files. Return a sentence on how close their logits are to the model's."""
    # Record the model's logits first, because merging the variants changes its weights.
    architecture = _export_architecture(model, variants, cfg.format)
    check = _make_check(cfg, model, architecture.max_context)

    # Convert the weights, and check that model.py computes the same function as the target architecture.
    needed = _merge_variants(model, variants)
    refuse(cfg.format, {f"the variant {name}": name != "classic" for name in needed})
    export = Export(architecture, _export_weights(model, architecture, cfg.format), tokenizer, cfg.dtype)
    check.compare_code(model, Reference(architecture, export.weights))

    # Write the files, then read them back and compare the logits.
    _FORMATS[cfg.format].write(export, path)
    if cfg.format == "gguf" and cfg.ollama:
        gguf_file.write_modelfile(export, path)
    written = _FORMATS[cfg.format].read(path)
    tolerance_dtype = cfg.dtype
    if cfg.dtype == "f32" and written.architecture.exact_gelu != architecture.exact_gelu:
        # llama.cpp has only the tanh form of GELU, which is about as far from the exact one as f16 is from f32.
        tolerance_dtype = "f16"
    return check.compare_logits(written.logits(check.tokens), tolerance_dtype)


def _write_with_code(cfg: Settings, model: Transformer, tokenizer: Tokenizer, variants: str, path: Path) -> str:
    import_optional("transformers", "--with_code")
    check = _make_check(cfg, model, model.config.max_context)
    needed = _merge_variants(model, variants)
    with_code.write(model, needed, tokenizer, cfg.dtype, path)
    written_logits = with_code.logits_in_fresh_process(path, check.tokens)
    return check.compare_logits(written_logits, cfg.dtype)


def _belongs_to_run_or_dataset(target: Path, out: Path) -> bool:
    """Whether --overwrite must spare `target`.

    An earlier export in a run's or a dataset's folder may be replaced. It is recognised by a suffix that their own
    files never have, or by being in a folder of its own.
    """
    if target.suffix in (".gguf", ".Modelfile"):
        return False

    # Spare datasets and checkpoints.
    in_dataset = any((target.parent / marker).exists() for marker in ("meta.json", "train.bin"))
    is_shard = re.fullmatch(r"data\d+\.bin|(.*_)?(train|val)(_.*)?\.bin", target.name)
    if in_dataset or is_shard or target.suffix == ".pt":
        return True

    # Spare a repo's code, without which its runs cannot be loaded.
    if target.suffix == ".py" and (target.parent / "train.py").exists():
        return True

    # In a run's folder, spare the copy of its code, and a file that --out names directly unless it is a .bin.
    runs = [folder for folder in target.parents if (folder / "latest.pt").exists() or (folder / "best.pt").exists()]
    if runs and target == out and out.suffix != ".bin":
        return True
    return any(target.is_relative_to(run / "code") for run in runs)


def _move_in(staging: Path, out: Path, overwrite: bool) -> None:
    """Move the finished files from the temporary folder `staging` to `out`."""
    files = [file for file in sorted(staging.rglob("*")) if file.is_file()]
    moves = {out.parent / file.relative_to(staging): file for file in files}

    # Check every destination before the first file is moved.
    for stray in {out / name for name in _READ_BY_LOADERS} - moves.keys():
        if stray.exists():
            raise UserError(f"{stray} exists, and would be read with the export. Move it, or choose another --out.")
    for target in filter(os.path.lexists, moves):
        if target.is_dir() or _belongs_to_run_or_dataset(target, out):
            raise UserError(f"{target} is a folder, or a run's or a dataset's file. Choose another --out.")
        if not overwrite:
            raise UserError(f"{target} exists. Choose another --out, or replace it with --overwrite.")

    for target, file in moves.items():
        target.parent.mkdir(exist_ok=True)
        os.replace(file, target)
        print(target)


def _command_to_try(cfg: Settings, out: Path) -> str:
    if out.is_relative_to(Path.cwd()):
        out = out.relative_to(Path.cwd())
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
    model = model_of(saved, cfg.allow_changed_model)
    tokenizer = load_tokenizer(**saved["tokenizer"])
    del saved["model"]  # This frees memory, since the model has its own copy of the weights.

    # Write to a temporary folder first, so that a failed export leaves no files.
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export", dir=out.parent) as staging:
        path = Path(staging, out.name)
        write = _write_with_code if cfg.with_code else _write_as_known_architecture
        closeness = write(cfg, model, tokenizer, saved["settings"]["variants"], path)
        if cfg.format == "hf":
            card = model_card(out.name, saved, model, tokenizer, cfg.with_code)
            (path / "README.md").write_text(card, "utf-8")
        _move_in(Path(staging), out, cfg.overwrite)
    note(closeness)
    note(f"to try it: {_command_to_try(cfg, out)}")


if __name__ == "__main__":
    run_script(main)
