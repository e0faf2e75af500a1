"""Scoring a model on lm-eval's tasks. The tasks, their prompts and their metrics are all lm-eval's own."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from model import Transformer
from parts.errors import UserError, import_extra, note, suggest
from parts.interop.boundary import expects_boundary
from parts.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from lm_eval.api.group import Group
    from lm_eval.api.task import Task
    from lm_eval.tasks import TaskManager


def score_tasks(
    model: Transformer,
    tokenizer: Tokenizer,
    tasks: list[str],
    task_dir: str,
    limit: int,
    batch_size: int,
    trained_here: bool = True,
) -> dict[str, dict[str, float]]:
    """Each task's metrics, as {"piqa": {"acc": ..., "acc_stderr": ...}}. A `limit` of 0 takes every example."""
    lm_eval = import_extra("lm_eval", "--tasks", "lm-eval")
    from parts.interop.task_model import TaskModel

    adds_boundary = expects_boundary(tokenizer, trained_here)
    note(f"tasks: prompts begin {'with' if adds_boundary else 'without'} the boundary token")
    with redirect_stdout(sys.stderr):  # lm-eval prints as it works, and standard output is for the result
        manager = _task_manager(tasks, task_dir)
        outcome = lm_eval.simple_evaluate(
            TaskModel(model.eval(), tokenizer, batch_size, adds_boundary),
            tasks=_load(manager, tasks),
            task_manager=manager,
            limit=limit or None,
            bootstrap_iters=1000,  # resamples behind the standard errors that have no formula
            log_samples=False,
        )
    return {task: _metrics(result) for task, result in outcome["results"].items()}


def _task_manager(tasks: list[str], task_dir: str) -> "TaskManager":
    from lm_eval.tasks import TaskManager

    folder = Path(task_dir).expanduser() if task_dir else None
    if folder and not any(folder.rglob("*.yaml")):
        raise UserError(f"--task_dir={task_dir} is not a folder with .yaml task files. docs/tasks.md shows one.")
    if folder:  # reading lm-eval's own thousands of task files takes seconds, so first try without them
        local = TaskManager(include_path=folder, include_defaults=False)
        if set(tasks) <= set(local.all_subtasks):
            return local
    return TaskManager(include_path=folder)


def _load(manager: "TaskManager", names: list[str]) -> "list[Task | Group]":
    """The tasks and groups with these names, with their data."""
    for name in names:
        if name not in manager.all_tasks:
            raise UserError(f"there is no task {name}.{suggest(name, manager.all_tasks)} lm-eval ls tasks lists them.")
    try:
        loaded = manager.load(list(dict.fromkeys(names)))
    except Exception as error:  # whatever datasets, the network or a task's own code may raise
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise UserError(
            f"cannot load {', '.join(names)} ({reason}). Check the connection and the task's file. "
            "--task_dir takes tasks whose data is on this machine."
        ) from None
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(f"{name} runs the model's output as code, or needs more than text. Choose another task.")
    groups = [group for name, group in loaded["groups"].items() if name in names]
    grouped = {task.task_name for group in groups for task in group.get_all_tasks()}
    return groups + [task for name, task in loaded["tasks"].items() if name not in grouped]


def _metrics(result: dict[str, object]) -> dict[str, float]:
    """lm-eval calls a metric "NAME,FILTER", and most tasks have the one filter "none"."""
    return {
        key.removesuffix(",none"): float(value)
        for key, value in result.items()
        if "," in key and isinstance(value, int | float)
    }
