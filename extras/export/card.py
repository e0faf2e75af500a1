"""A model card, from what the checkpoint knows of its run. Of its data and its base, it names only public Hub repos."""

import math
import re
from pathlib import Path

from model import Transformer
from parts.errors import import_optional
from parts.files import Checkpoint
from parts.hub import hub_repo
from parts.tokenizer import Tokenizer

_CARRIES_CODE = (
    "This folder carries code: its .py files define the model. Read them, then load it with "
    "`AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)`."
)


def model_card(title: str, saved: Checkpoint, model: Transformer, tokenizer: Tokenizer, with_code: bool) -> str:
    config, settings, progress = model.config, saved["settings"], saved.get("progress")
    facts = {
        "Parameters": f"{sum(weight.numel() for weight in model.parameters()):,}",
        "Shape": f"depth {config.n_layer}, width {config.n_embd}, heads {config.n_head}",
        "Context": f"{config.max_context:,} tokens",
        "Tokenizer": f"{tokenizer.kind}, {tokenizer.vocab_size:,} ids",
    }
    header = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [wrenlm]"]
    if settings.get("init_from", "scratch") != "scratch":
        base = _public_repo(settings["init_from"], "model")
        facts["Fine-tuned from"] = base or "another model"
        header += [f'base_model: "{base}"'] if base else []
    if progress:  # trained here
        datasets = [settings["dataset"]] if isinstance(settings["dataset"], str) else settings["dataset"]
        streams = [re.match("hf:[^@:]*", str(name)) for name in datasets]  # without a revision or subset
        repos = [_public_repo(stream[0], "dataset") if stream else None for stream in streams]
        facts["Data"] = ", ".join(dict.fromkeys(repo or "the author's own" for repo in repos))
        facts["Training"] = (
            f"{saved['step']:,} of {settings['max_iters']:,} steps, {progress['tokens']:,} tokens, "
            f"{settings['block_size']:,} at a time"
        )
        facts["Optimizer"] = f"{settings['optimizer']}, {settings['schedule']}, peak {settings['learning_rate']:g}"
        if settings["variants"]:
            facts["Variants in training"] = settings["variants"]
        if math.isfinite(loss := progress["record"].get("val_loss", math.nan)):
            facts["Validation loss"] = f"{loss:.4f} a token"
    lines = ["---", *header, "---", "", f"# {_as_text(title)}", "", "A language model, exported by wrenlm.", ""]
    lines += [_CARRIES_CODE, ""] if with_code else []
    lines += ["| | |", "|---|---|", *(f"| {fact} | {_as_text(value)} |" for fact, value in facts.items())]
    lines += ["", "Before you publish it, add its licence, its intended use and where its data came from."]
    return "\n".join(lines) + "\n"


def _public_repo(name: str, repo_type: str) -> str | None:
    """The Hub is asked, without a token, only about a repo that this machine has downloaded from it."""
    hub, repo = import_optional("huggingface_hub", "--format=hf"), hub_repo(name)
    cache = import_optional("huggingface_hub.constants", "--format=hf").HF_HUB_CACHE
    if not repo or not Path(cache, f"{repo_type}s--{repo.replace('/', '--')}").is_dir():
        return None
    try:
        return None if hub.repo_info(repo, repo_type=repo_type, token=False, timeout=5).private else repo
    except Exception:  # it is private, or there is no connection
        return None


def _as_text(value: str) -> str:
    """On one line, and with no sign that Markdown would act on."""
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(value.split()))
