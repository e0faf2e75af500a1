"""A Hugging Face dataset at one commit, streamed through `datasets` one file at a time, with retries."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

from parts.errors import UserError, import_optional, printable
from parts.records import Record

_RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 60, 90, 120)  # in all, more than the Hub's rate-limit window of 300
_Result = TypeVar("_Result")


class HubDataset:
    """hf:OWNER/NAME[@REVISION][:SUBSET[:SPLIT]], at `commit` if given. A local folder may stand for OWNER/NAME."""

    def __init__(self, name: str, commit: str = "") -> None:
        self.name = name
        self.location, subset, split = parse_name(name)
        revision = ""
        if not Path(self.location).exists():
            self.location, _, revision = self.location.partition("@")
        datasets = import_optional("datasets", "reading hf: sources")
        datasets.disable_progress_bars()
        # Its own retries miss some errors and wait for minutes on others, so those below do the work.
        datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
        for setting in [key for key in vars(datasets.config) if key.endswith("RETRY_INTERVAL")]:
            setattr(datasets.config, setting, 0)
        self.commit = ""
        if not Path(self.location).exists():
            api = import_optional("huggingface_hub", "reading hf: sources").HfApi()
            self.commit = commit or self._retrying(
                lambda: api.dataset_info(self.location, revision=revision or None, timeout=100).sha
            )
        elif revision:
            raise UserError(f"{self.location} is a local folder, which has no revision {revision}. Leave that out.")

        def load() -> None:
            builder = datasets.load_dataset_builder(self.location, subset or None, revision=self.commit or None)
            self._dataset = builder.as_streaming_dataset(split or "train")
            self._urls = list((builder.config.data_files or {}).get(split or "train", []))

        self._retrying(load)
        self.local_files = [] if self.commit else [Path(url.rpartition("::")[2]) for url in self._urls]
        self.file_count: int = self._dataset.num_shards

    @cached_property
    def file_sizes(self) -> list[int]:
        """In bytes; all equal where they cannot be told."""
        if len(self._urls) != self.file_count or any("::" in url for url in self._urls):
            return [1] * self.file_count
        system = import_optional("fsspec", "reading hf: sources").url_to_fs(self._urls[0])[0]
        return self._retrying(lambda: [max(1, system.size(url)) for url in self._urls])

    def rows(self, file: int) -> Iterator[Record]:
        """After a failure the file is opened again, and the rows already given are passed over."""
        given = attempt = 0
        while True:
            try:
                batches = self._dataset.shard(self.file_count, file).iter(100)  # several times as fast as by rows
                rows = (dict(zip(b, row, strict=True)) for b in batches for row in zip(*b.values(), strict=True))
                for row in islice(rows, given, None):
                    given, attempt = given + 1, 0
                    yield row
                return
            except Exception as error:
                self._wait_or_give_up(error, attempt)
                attempt += 1

    def _retrying(self, action: Callable[[], _Result], attempt: int = 0) -> _Result:
        try:
            return action()
        except Exception as error:
            self._wait_or_give_up(error, attempt)
        return self._retrying(action, attempt + 1)

    def _wait_or_give_up(self, error: Exception, attempt: int) -> None:
        reason = printable(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
        if "scripts are no longer supported" in reason:
            raise UserError(f"{self.name} needs a loading script, which datasets no longer runs. Use a Parquet copy.")
        status, asked_seconds = _answer_behind(error)
        if Path(self.location).exists() or "Offline" in reason:
            retries = 0
        elif status in (401, 403, 404) or (
            not status and isinstance(error, ValueError | TypeError | KeyError | FileNotFoundError)
        ):
            retries = 3  # a server's passing fault can surface as a missing file or as broken data
        else:
            retries = len(_RETRY_SECONDS)
        if attempt >= retries:
            raise UserError(
                f"cannot read {self.name} ({reason}). Check its name, subset and split, and the connection; set "
                "HF_TOKEN for a private or gated dataset, or for a higher rate limit. Then run the same command again."
            ) from None
        seconds = max(_RETRY_SECONDS[attempt], asked_seconds)
        if status == 429:
            reason = "the Hub's rate limit is reached (it is higher with HF_TOKEN set)"
        print(f"{self.name}: {reason[:150]}; trying again in {seconds} s", file=sys.stderr, flush=True)
        time.sleep(seconds)


def _answer_behind(error: BaseException | None) -> tuple[int, int]:
    """The HTTP status that caused an error, and the seconds for which the server asked us to wait; or zeros."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__ or error.__context__
    if (response := getattr(error, "response", None)) is None:
        return 0, 0
    # huggingface_hub waits by itself on downloads, but not on all of its API.
    parse = getattr(import_optional("huggingface_hub.utils", "reading hf: sources"), "parse_ratelimit_headers", None)
    limit = parse(response.headers) if parse and response.status_code == 429 else None
    after = response.headers.get("Retry-After", "")
    return response.status_code, max(int(after) if after.isdigit() else 0, limit.reset_in_seconds if limit else 0)


def parse_name(name: str) -> tuple[str, str, str]:
    """Location, subset and split. Colons up to the last slash belong to the location."""
    head, slash, tail = name.removeprefix("hf:").replace("\\", "/").rpartition("/")
    last, subset, split = [*tail.split(":"), "", ""][:3]
    return head + slash + last, subset, split


def hub_repo(name: str) -> str | None:
    """The repo on the Hub that `name` means. None if it may be a path, mistyped or not: that stays on this machine."""
    repo = name.removeprefix("hf:")
    if re.fullmatch(r"gpt2(-medium|-large|-xl)?", repo):  # nanoGPT's names
        return f"openai-community/{repo}"
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo):
        return None
    owner, _, last = repo.partition("/")
    is_path = owner in ("out", "data") or Path(owner).exists() or last.endswith((".pt", ".json", ".model"))
    is_misspelt_path = get_close_matches(owner, [path.parent.name for path in Path().glob(f"*/{last}")])
    return repo if name.startswith("hf:") or not (is_path or is_misspelt_path) else None
