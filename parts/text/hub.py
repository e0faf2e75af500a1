"""A Hugging Face dataset, streamed through `datasets` one file at a time, with retries."""

import sys
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from parts.errors import UserError, import_extra

_RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 60)


class HubDataset:
    """hf:OWNER/NAME[:SUBSET[:SPLIT]]. A local folder may stand for OWNER/NAME."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.location, self.subset, self.split = parse_name(name)
        datasets = import_extra("datasets", "reading hf: sources")
        datasets.disable_progress_bars()
        # Its own retries miss some errors and wait for minutes on others, so those below do the work.
        datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 1
        for setting in [key for key in vars(datasets.config) if key.endswith("RETRY_INTERVAL")]:
            setattr(datasets.config, setting, 0)
        for attempt in count():
            try:
                self._dataset = datasets.load_dataset(
                    self.location, self.subset or None, split=self.split or "train", streaming=True
                )
                break
            except Exception as error:
                self._wait_or_give_up(error, attempt)
        self.file_count: int = self._dataset.num_shards

    def rows(self, file: int) -> Iterator[dict[str, Any]]:
        """After a failure the file is opened again, and the rows already given are passed over."""
        given = attempt = 0
        while True:
            try:
                for row in islice(self._dataset.shard(self.file_count, file), given, None):
                    given, attempt = given + 1, 0
                    yield row
                return
            except Exception as error:
                self._wait_or_give_up(error, attempt)
                attempt += 1

    def _wait_or_give_up(self, error: Exception, attempt: int) -> None:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        if "scripts are no longer supported" in reason:
            raise UserError(
                f"{self.name} needs a loading script, which datasets no longer runs. Use a Parquet copy of it."
            )
        # A server's error can surface as a missing file or as broken data, so even those get a few more tries.
        looks_final = isinstance(error, ValueError | TypeError | KeyError | FileNotFoundError)
        is_local = Path(self.location).exists() or "Offline" in reason
        if attempt >= (0 if is_local else 3 if looks_final else len(_RETRY_SECONDS)):
            raise UserError(
                f"cannot read {self.name} ({reason}). Check its name, subset and split, your access to it and the "
                "connection; then run the same command again."
            ) from None
        print(f"{self.name}: {reason[:150]}; trying again in {_RETRY_SECONDS[attempt]} s", file=sys.stderr)
        time.sleep(_RETRY_SECONDS[attempt])


def parse_name(name: str) -> tuple[str, str, str]:
    """Location, subset and split. Colons up to the last slash belong to the location."""
    head, slash, tail = name.removeprefix("hf:").replace("\\", "/").rpartition("/")
    last, subset, split = [*tail.split(":"), "", ""][:3]
    return head + slash + last, subset, split
