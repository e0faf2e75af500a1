"""nanoGPT's flags that train.py lacks: each is translated, or refused with what to do instead."""

from typing import NamedTuple

from configurator import Values
from parts.datasets import find_dataset
from parts.errors import UserError, command, note


class Translation(NamedTuple):
    explanation: str
    settings: Values | None  # what takes the flag's place; None if nothing can


# By the flag, and by its value where that matters.
_FLAGS = {
    "always_save_checkpoint": Translation("always_save_checkpoint is not needed: best.pt and latest.pt are kept", {}),
    "backend": Translation("backend follows --device, with nccl for cuda and otherwise gloo", {}),
    "bias": Translation("leave out bias: the plain model has no biases, and --variants=classic has them all", None),
    "decay_lr=True": Translation("decay_lr=True is --schedule=cosine", {"schedule": "cosine"}),
    "decay_lr=False": Translation(
        "decay_lr=False is --schedule=constant --warmup_iters=0", {"schedule": "constant", "warmup_iters": 0}
    ),
    "eval_only=True": Translation("in place of eval_only, run `{evaluate}`", None),
    "eval_only=False": Translation("eval_only=False is not needed, as evaluate.py has that job", {}),
}
_SHAPE = ("n_layer", "n_head", "n_embd", "block_size")


def translate(given: Values, nanogpt_keys: list[str]) -> Values:
    """`given` in train.py's terms. Whatever would run differently from nanoGPT is refused, all in one message."""
    ours = {key: value for key, value in given.items() if key not in nanogpt_keys}
    is_new_model = given.get("init_from", "scratch") == "scratch" and not (
        given.get("resume") or given.get("resume_from")
    )
    if not nanogpt_keys and not is_new_model:
        return ours

    translated, obstacles = [], []
    for key in nanogpt_keys:
        is_true = str(given[key]).lower() in ("true", "yes", "1")
        explanation, settings = _FLAGS.get(key) or _FLAGS[f"{key}={is_true}"]
        if settings is None:
            obstacles.append(explanation.format(evaluate=_evaluate_command(given)))
        else:
            translated.append(explanation)
            ours |= settings

    # nanoGPT's defaults are not ours.
    left_out = [key for key in _SHAPE if key not in given]
    if is_new_model and left_out:
        obstacles.append(
            f"put config/124M.py first for nanoGPT's defaults: here {', '.join(left_out)} and the learning rate "
            "default to those of a far smaller model"
        )
    elif is_new_model and "variants" not in given:
        obstacles.append("add --variants=classic for nanoGPT's GPT-2 block, or --variants= for the Llama block")
    dataset = given.get("dataset")
    if isinstance(dataset, str) and ":" not in dataset and not find_dataset(dataset):
        obstacles.append(f"there is no data/{dataset}: give nanoGPT's folder as --dataset, or run prepare.py")

    if obstacles:
        steps = " ".join(f"({number}) {text[0].upper()}{text[1:]}." for number, text in enumerate(obstacles, 1))
        also = f" Also, {'; '.join(translated)}." if translated else ""
        raise UserError(f"these are nanoGPT's settings. {steps}{also} See docs/training.md.")
    note(f"nanoGPT's settings: {'; '.join(translated)}")
    return ours


def _evaluate_command(given: Values) -> str:
    model = given.get("init_from", "scratch")
    if model == "scratch":
        model = given.get("out_dir", "RUN")
    return command("evaluate", f"--ckpt={model}", f"--dataset={given.get('dataset', 'openwebtext')}")
