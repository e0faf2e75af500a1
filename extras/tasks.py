"""Scoring a model on lm-eval's tasks. The tasks, their prompts and their metrics are all lm-eval's own.

Text is encoded and cut as lm-eval would for the model's Hugging Face export, so that the two give equal scores.
"""

import sys
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from model import Context, Transformer
from parts.errors import UserError, note, suggest
from parts.generation import Generator
from parts.sampling import Sampling
from parts.tokenizer import Tokenizer

try:
    from lm_eval import simple_evaluate
    from lm_eval.api.group import Group
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.task import Task
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise UserError(f"--tasks needs lm-eval ({error}). Install it with: pip install lm-eval") from None

Request = tuple[object, list[int], list[int]]  # (lm-eval's cache key, context ids, continuation ids)


def score_tasks(
    model: Transformer,
    tokenizer: Tokenizer,
    tasks: list[str],
    task_dir: str,
    limit: int,
    batch_size: int,
    *,
    num_fewshot: int | None = None,
) -> dict[str, dict[str, float]]:
    """Each task's metrics, as {"piqa": {"acc": ..., "acc_stderr": ...}}.

    A `limit` of 0 takes every example. Without `num_fewshot`, each task has its own number of solved examples.
    """
    with redirect_stdout(sys.stderr):  # lm-eval prints as it works, but stdout is kept for the result.
        manager = _task_manager(tasks, task_dir)
        outcome = simple_evaluate(
            TaskModel(model.eval(), tokenizer, batch_size),
            tasks=_load(manager, tasks),
            task_manager=manager,
            num_fewshot=num_fewshot,
            limit=limit or None,
            bootstrap_iters=1000,  # Standard errors that have no formula are estimated from this many resamples.
            log_samples=False,
        )
    return {task: _metrics(result) for task, result in outcome["results"].items()}


def _task_manager(tasks: list[str], task_dir: str) -> TaskManager:
    folder = Path(task_dir).expanduser() if task_dir else None
    if folder and not any(folder.rglob("*.yaml")):
        raise UserError(f"--task_dir={task_dir} is not a folder with .yaml task files. docs/using.md shows one.")
    if folder:  # Reading lm-eval's thousands of task files takes seconds, so first try without them.
        local = TaskManager(include_path=folder, include_defaults=False)
        if set(tasks) <= set(local.all_subtasks):
            return local
    return TaskManager(include_path=folder)


def _load(manager: TaskManager, names: list[str]) -> list[Task | Group]:
    """Loads the tasks and groups with these names, and their data."""
    for name in names:
        if name not in manager.all_tasks:
            raise UserError(f"there is no task {name}.{suggest(name, manager.all_tasks)} lm-eval ls tasks lists them.")
    try:
        loaded = manager.load(list(dict.fromkeys(names)))
    except Exception as error:  # The datasets library, the network and a task's own code can raise anything.
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise UserError(
            f"cannot load {', '.join(names)} ({reason}). Check the connection and the task's file. "
            "--task_dir takes tasks whose data is on this machine."
        ) from None
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(f"{name} runs the model's output as code, or needs more than text. Choose another task.")

    # A task that belongs to a requested group is not listed a second time.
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


class TaskModel(TemplateLM):
    """Wraps a model in lm-eval's interface, which scores continuations and completes prompts."""

    def __init__(self, model: Transformer, tokenizer: Tokenizer, batch_size: int) -> None:
        super().__init__()
        self.model = model
        self.our_tokenizer = tokenizer
        self.batch_size = batch_size
        self.prefix = [tokenizer.boundary_id] if tokenizer.begins_with_boundary else []
        self.max_context = model.config.max_context
        self._device = model.embedding.weight.device

    @property
    def eot_token_id(self) -> int:
        """The token that goes before a text that has no context."""
        start = self.our_tokenizer.start_id
        return self.tok_encode("\n")[0] if start is None else start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        ids = self.our_tokenizer.encode(string).tolist()
        return ids if add_special_tokens is False else self.prefix + ids

    @torch.inference_mode()
    def _loglikelihood_tokens(self, requests: list[Request], **_: object) -> list[tuple[float, bool]]:
        """For each continuation, its log-probability, and whether greedy decoding would have written it."""
        # Group the requests by their input. One-token choices have the same input, so they share a forward pass.
        requests_by_input = defaultdict(list)
        for index, (_key, context, continuation) in enumerate(requests):
            if len(continuation) > self.max_context:
                raise UserError(
                    f"an answer in this task has {len(continuation)} tokens, and the model's context is "
                    f"{self.max_context}. Choose a task with shorter answers, or a model with a longer context."
                )
            tokens = (context + continuation)[:-1] or [self.eot_token_id]
            requests_by_input[tuple(tokens[-self.max_context :])].append(index)
        cut = sum(len(context + continuation) - 1 > self.max_context for _key, context, continuation in requests)
        if cut:
            note(f"{cut:,} of {len(requests):,} texts lose their start to the context of {self.max_context} tokens")

        # The inputs are sorted by length, so that a batch needs little padding.
        results = {}
        inputs = sorted(requests_by_input, key=len, reverse=True)
        for start in tqdm(range(0, len(inputs), self.batch_size), "scoring", unit="batch", disable=None):
            rows = inputs[start : start + self.batch_size]
            padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)  # (B, T)
            hidden = self.model.hidden_states(Context(padded.to(self.device)))  # (B, T, C)

            # Only the states that predict a continuation go through the head.
            indices = []
            states = []
            for row, row_states in zip(rows, hidden, strict=True):
                for index in requests_by_input[row]:
                    _key, _context, continuation = requests[index]
                    indices.append(index)
                    states.append(row_states[len(row) - len(continuation) : len(row)])
            log_probs = self.model.to_logits(torch.cat(states)).float().log_softmax(-1)  # (continuation tokens, V)

            # Add up the log-probabilities of each continuation's tokens.
            lengths = [len(part) for part in states]
            for index, predicted in zip(indices, log_probs.split(lengths), strict=True):
                _key, _context, continuation = requests[index]
                targets = torch.tensor(continuation, dtype=torch.long, device=self.device)
                total = predicted.gather(1, targets[:, None]).sum()
                is_greedy = torch.equal(predicted.argmax(-1), targets)
                results[index] = (float(total), is_greedy)
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """The log-probability of each whole text, summed over windows that fit the context."""
        request_of_window: list[int] = []
        windows: list[Request] = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.eot_token_id, self.max_context, context_len=1):
                context, continuation = make_disjoint_window(window)
                request_of_window.append(index)
                windows.append((None, context, continuation))

        totals = [0.0] * len(requests)
        for index, (log_prob, _) in zip(request_of_window, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += log_prob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Completes each prompt, up to one of the task's stop strings or its limit of tokens."""
        replies = []
        shortened_answers = 0
        shortened_prompts = 0
        for index, request in enumerate(tqdm(requests, "writing", unit="answer", disable=None)):
            prompt = self.tok_encode(request.args[0]) or [self.eot_token_id]
            options = normalize_gen_kwargs(request.args[1])

            # The prompt and the answer must fit into the context together.
            max_new_tokens = options["max_gen_toks"]
            if max_new_tokens >= self.max_context:
                max_new_tokens = self.max_context // 2
                shortened_answers += 1
            max_prompt_tokens = self.max_context - max_new_tokens
            if len(prompt) > max_prompt_tokens:
                shortened_prompts += 1

            # Generate until a stop string appears.
            temperature = options.get("temperature", 1.0) if options["do_sample"] else 0.0
            sampling = Sampling(temperature, top_k=options.get("top_k", 0), top_p=options.get("top_p", 1.0))
            generator = Generator(self.model, self.our_tokenizer, sampling, seed=index)
            generator.set_prompt(prompt[-max_prompt_tokens:])
            reply = ""
            for (text,) in generator.stream(max_new_tokens):
                reply += text
                if any(stop in reply for stop in options["until"] if stop):
                    break
            replies.append(postprocess_generated_text(reply, options["until"], None))

        if shortened_answers:
            note(f"answers are limited to {self.max_context // 2} tokens, half of the model's context")
        if shortened_prompts:
            note(f"{shortened_prompts:,} of {len(requests):,} prompts lose their start, to leave room for the answer")
        return replies
