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

_RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 60, 90, 120)  # Their sum outlasts the Hub's rate-limit window of 300 s.
_Result = TypeVar("_Result")


class HubDataset:
    """hf:OWNER/NAME[@REVISION][:SUBSET[:SPLIT]], at `commit` if given. A local folder may stand for OWNER/NAME."""

    def __init__(self, name: str, commit: str = "") -> None:
        self.name = name
        self.location, subset, split = parse_name(name)
        revision = ""
        if not Path(self.location).exists():
            self.location, _, revision = self.location.partition("@")

        # The library's own retries miss some errors and wait for minutes on others, so this class retries instead.
        datasets = import_optional("datasets", "reading hf: sources")
        datasets.disable_progress_bars()
        datasets.config.STREAMING_READ_MAX_RETRIES = 1
        datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
        for setting in [key for key in vars(datasets.config) if key.endswith("RETRY_INTERVAL")]:
            setattr(datasets.config, setting, 0)

        # A dataset on the Hub is pinned to one commit, so that it cannot change while it is being read.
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
        """The size of each file in bytes. If the sizes are unknown, they are all 1."""
        if len(self._urls) != self.file_count or any("::" in url for url in self._urls):
            return [1] * self.file_count
        filesystem = import_optional("fsspec", "reading hf: sources").url_to_fs(self._urls[0])[0]
        return self._retrying(lambda: [max(1, filesystem.size(url)) for url in self._urls])

    def rows(self, file: int) -> Iterator[Record]:
        """Yields the rows of one file. After a failure it opens the file again, and skips the rows already yielded."""
        rows_yielded = 0
        attempt = 0
        while True:
            try:
                # Reading in batches is several times as fast as reading row by row. A batch is {column: values}.
                batches = self._dataset.shard(self.file_count, file).iter(100)
                rows = (
                    dict(zip(batch, values, strict=True))
                    for batch in batches
                    for values in zip(*batch.values(), strict=True)
                )
                for row in islice(rows, rows_yielded, None):
                    rows_yielded += 1
                    attempt = 0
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
        """Sleeps until it is time for the next attempt, or raises a UserError if there is to be none."""
        one_line = " ".join(str(error).split())
        reason = printable(f"{type(error).__name__}: {one_line[:400]}")
        if "scripts are no longer supported" in reason:
            raise UserError(f"{self.name} needs a loading script, which datasets no longer runs. Use a Parquet copy.")

        # The number of retries depends on how likely the error is to go away.
        status, asked_seconds = _http_status_and_wait(error)
        is_data_error = not status and isinstance(error, ValueError | TypeError | KeyError | FileNotFoundError)
        if Path(self.location).exists() or "Offline" in reason:
            retries = 0
        elif status in (401, 403, 404) or is_data_error:
            retries = 3  # A temporary fault of the server can look like a missing file or like broken data.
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


def _http_status_and_wait(error: BaseException | None) -> tuple[int, int]:
    """The HTTP status behind an error, and the seconds that the server asks us to wait. Each is 0 if there is none."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__ or error.__context__
    response = getattr(error, "response", None)
    if response is None:
        return 0, 0

    # huggingface_hub waits out the rate limit by itself for downloads, but not for all of its API calls.
    hub_utils = import_optional("huggingface_hub.utils", "reading hf: sources")
    parse_headers = getattr(hub_utils, "parse_ratelimit_headers", None)
    rate_limit = None
    if parse_headers and response.status_code == 429:
        rate_limit = parse_headers(response.headers)
    reset_seconds = rate_limit.reset_in_seconds if rate_limit else 0

    retry_after = response.headers.get("Retry-After", "")
    retry_seconds = int(retry_after) if retry_after.isdigit() else 0
    return response.status_code, max(retry_seconds, reset_seconds)


def parse_name(name: str) -> tuple[str, str, str]:
    """Splits an hf: name into location, subset and split. Colons before the last slash belong to the location."""
    head, slash, tail = name.removeprefix("hf:").replace("\\", "/").rpartition("/")
    last, subset, split = [*tail.split(":"), "", ""][:3]
    return head + slash + last, subset, split


def hub_repo(name: str) -> str | None:
    """The Hub repo that `name` means, or None. What may be a path, even a mistyped one, is never sent to the Hub."""
    repo = name.removeprefix("hf:")
    if re.fullmatch(r"gpt2(-medium|-large|-xl)?", repo):  # These are nanoGPT's names for GPT-2.
        return f"openai-community/{repo}"
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo):
        return None

    # OWNER/NAME could also be a relative path. Only the prefix hf: rules that out.
    owner, _, last = repo.partition("/")
    is_path = owner in ("out", "data") or Path(owner).exists() or last.endswith((".pt", ".json", ".model"))
    folders_with_name = [path.parent.name for path in Path().glob(f"*/{last}")]
    is_misspelt_path = bool(get_close_matches(owner, folders_with_name))
    if (is_path or is_misspelt_path) and not name.startswith("hf:"):
        return None
    return repo
