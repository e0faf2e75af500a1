"""The model card of an export. It names the run's datasets and base model only if they are public Hub repos."""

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
    """Return the text of README.md: a YAML header for the Hub, and a table of facts from the checkpoint."""
    config = model.config
    settings = saved["settings"]
    progress = saved.get("progress")

    # Describe the model, and the base model if it is a fine-tune.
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
        if base:
            header.append(f'base_model: "{base}"')

    # Describe the training. An imported model has no record of it.
    if progress:
        datasets = [settings["dataset"]] if isinstance(settings["dataset"], str) else settings["dataset"]
        data_names = []
        for name in datasets:
            hub_name = re.match("hf:[^@:]*", str(name))  # This leaves out the revision and the subset.
            repo = _public_repo(hub_name[0], "dataset") if hub_name else None
            data_names.append(repo or "the author's own")
        facts["Data"] = ", ".join(dict.fromkeys(data_names))
        facts["Training"] = (
            f"{saved['step']:,} of {settings['max_iters']:,} steps, {progress['tokens']:,} tokens, "
            f"{settings['block_size']:,} at a time"
        )
        facts["Optimizer"] = f"{settings['optimizer']}, {settings['schedule']}, peak {settings['learning_rate']:g}"
        if settings["variants"]:
            facts["Variants in training"] = settings["variants"]
        loss = progress["record"].get("val_loss", math.nan)
        if math.isfinite(loss):
            facts["Validation loss"] = f"{loss:.4f} a token"

    # Lay it all out as Markdown.
    lines = ["---", *header, "---", ""]
    lines += [f"# {_escape_markdown(title)}", "", "A language model, exported by wrenlm.", ""]
    if with_code:
        lines += [_CARRIES_CODE, ""]
    lines += ["| | |", "|---|---|"]
    lines += [f"| {fact} | {_escape_markdown(value)} |" for fact, value in facts.items()]
    lines += ["", "Before you publish it, add its licence, its intended use and where its data came from."]
    return "\n".join(lines) + "\n"


def _public_repo(name: str, repo_type: str) -> str | None:
    """Return the repo's name if it is public. The Hub is asked, without a token, only about repos in the cache."""
    hub = import_optional("huggingface_hub", "--format=hf")
    repo = hub_repo(name)
    cache = import_optional("huggingface_hub.constants", "--format=hf").HF_HUB_CACHE
    if not repo or not Path(cache, f"{repo_type}s--{repo.replace('/', '--')}").is_dir():
        return None
    try:
        return None if hub.repo_info(repo, repo_type=repo_type, token=False, timeout=5).private else repo
    except Exception:  # The repo is private, or there is no connection.
        return None


def _escape_markdown(value: str) -> str:
    """Put `value` on one line, and escape the characters that have a meaning in Markdown."""
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(value.split()))
