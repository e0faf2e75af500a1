"""Write a model for other tools: Hugging Face transformers, llama.cpp and Ollama, or llama2.c.

python export.py --ckpt=out/mine --format=hf|gguf|llama2c --out=PATH
"""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from configurator import configure
from model import Transformer
from parts.assembly import import_variants, variant_names
from parts.checkpoint import model_of, open_checkpoint
from parts.errors import UserError, note, run_script
from parts.files import Checkpoint
from parts.interop.architecture import Architecture
from parts.interop.exporters import Export, refuse
from parts.interop.exporters.card import model_card
from parts.interop.hf_layout import Weights, expected_shape, stacks, to_hf
from parts.interop.proof import Proof
from parts.interop.reference import Reference
from parts.tokenizers.loading import load_tokenizer

# In a Hugging Face folder, each of these would change the model that is loaded.
_READ_BY_LOADERS = ["tokenizer.model", "wrenlm_tokenizer.json", "chat_template.jinja", "special_tokens_map.json"]
_READ_BY_LOADERS += ["added_tokens.json", "adapter_config.json", "model.safetensors.index.json"]


@dataclass
class Settings:
    ckpt: str = "out/stdlib"  # a run folder, a .pt file, or a Hugging Face name or folder
    format: Literal["hf", "gguf", "llama2c"] = "hf"  # for transformers, llama.cpp or llama2.c's run.c
    out: str = ""  # a folder for hf, otherwise a file; gguf also writes NAME.Modelfile, and llama2c NAME.tokenizer.bin
    dtype: Literal["f32", "f16", "q8_0"] = "f32"  # of the weights; f16 is for hf and gguf, q8_0 for gguf
    overwrite: bool = False  # replace an earlier export; never anything else

    def __post_init__(self) -> None:
        if not self.out:
            raise ValueError("say where the export goes, with --out=PATH")


def _remove_variants(model: Transformer, variants: str, target: str) -> None:
    """Those that only training uses are left out, and those that have a `merge` go into the plain weights."""
    left_out = []
    for name in variant_names(variants):
        module = import_variants(name)[0]
        if getattr(module, "TRAINING_ONLY", False):
            left_out.append(name)
        elif hasattr(module, "merge"):
            module.merge(model)
            note(f"merged {name} into the weights")
        else:
            refuse(target, {f"the variant {name}": name != "classic"})
    if left_out:
        note(f"leaving out {' and '.join(left_out)}, which only training uses")


def _architecture(model: Transformer, saved: Checkpoint, target: str) -> Architecture:
    architecture = Architecture.of(model.config, is_gpt2="classic" in variant_names(saved["settings"]["variants"]))
    trained_context = architecture.block_size
    # Fine-tuning may have shortened the context. RoPE still reaches as far, but GPT-2's table of positions was cut.
    if saved.get("source") and not architecture.is_gpt2:
        architecture.block_size = max(trained_context, saved["source"]["block_size"])
    if architecture.window >= trained_context and target != "hf":  # within its reach, a window changes nothing
        architecture.block_size = min(architecture.block_size, architecture.window)
    if architecture.window >= architecture.block_size:
        architecture.window = 0

    refuse(target, {"qk_norm with qkv_bias": architecture.qk_norm and architecture.qkv_bias})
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
    weights = model.state_dict()
    expected = {name for name, _ in stacks(architecture)} | {"head.weight"}
    added = [name for name in weights if name not in expected and not name.startswith("extra_losses.")]
    if added:
        refuse(target, {f"weights added to model.py, such as {added[0]}": True})
    for name in sorted(expected):
        is_changed = name not in weights or weights[name].shape != expected_shape(name, architecture)
        refuse(target, {f"the removal of {name} from model.py, or a change of its shape": is_changed})
    return to_hf(weights, architecture)


def _move_in(staging: Path, out: Path, earlier: set[Path], overwrite: bool) -> None:
    """Put the new files in place of the `earlier` export's. Any other file is somebody's work, and stays."""
    moves = {file: out.parent / file.relative_to(staging) for file in sorted(staging.rglob("*")) if file.is_file()}
    for stray in {out / name for name in _READ_BY_LOADERS} - earlier:
        if stray.exists():
            raise UserError(f"{stray} exists, and would be read with the export. Move it, or choose another --out.")
    for file, target in list(moves.items()):
        if not os.path.lexists(target):
            continue
        if target in earlier:
            if not overwrite:
                raise UserError(f"{target} exists. Choose another --out, or replace that export with --overwrite.")
        elif target != out and (target.name == "README.md" or target.suffix == ".Modelfile"):
            note(f"keeping your {target}")
            del moves[file]
        else:
            raise UserError(f"{target} exists, and is not as export.py wrote it. Move it, or choose another --out.")
    for file, target in moves.items():
        target.parent.mkdir(exist_ok=True)
        os.replace(file, target)
        print(target)
    for stale in earlier - set(moves.values()):
        stale.unlink(missing_ok=True)


def main() -> None:
    cfg = configure(Settings)
    exporter = __import__(f"parts.interop.exporters.{cfg.format}", fromlist=["write"])
    out = Path(cfg.out).expanduser().resolve()
    if cfg.format != "hf" and out.is_dir():
        out /= "model.gguf" if cfg.format == "gguf" else "model.bin"
    if cfg.format == "hf" and out.is_file():
        raise UserError(f"{out} exists, and --format=hf writes a folder. Choose another --out.")

    saved = open_checkpoint(cfg.ckpt)
    model = model_of(saved)
    if "probe" in saved and not model.answers_probe(saved["probe"]):
        raise UserError("the export would not be the model that was trained. Use the code that trained it.")
    del saved["model"]  # the model has a copy
    proof = Proof(model)
    _remove_variants(model, saved["settings"]["variants"], cfg.format)
    architecture = _architecture(model, saved, cfg.format)
    weights = _weights(model, architecture, cfg.format)
    proof.check_code(model, Reference(architecture, weights))

    tokenizer = load_tokenizer(**saved["tokenizer"])
    trained_here = "file" in saved
    tuned_to_chat = saved.get("data", {}).get("conversations", False)
    parameters = sum(tensor.numel() for tensor in weights.values())
    card = model_card(out.name, saved, architecture, parameters, tokenizer)
    export = Export(architecture, weights, tokenizer, trained_here, tuned_to_chat, cfg.dtype, card)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export", dir=out.parent) as staging:  # so a failure leaves nothing
        exporter.write(export, Path(staging, out.name))
        difference = proof.check_files(exporter.read(Path(staging, out.name)), cfg.dtype)
        _move_in(Path(staging), out, exporter.own_files(out), cfg.overwrite)
    note(f"run as a {architecture.family} model, these files give the model's logits to within {difference:.2g}")


if __name__ == "__main__":
    run_script(main)
