"""Files on disk: writing so that a kill or a full disk loses nothing, and locking a folder."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock

from parts.errors import UserError, note

Checkpoint = dict[str, Any]  # train.py shows its keys; reading adds "file"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(path.name + ".tmp")
    try:
        partial.unlink(missing_ok=True)  # one that a kill left may be a link to a file in use
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps the system's error
        if not isinstance(cause, OSError):
            raise
        raise UserError(
            f"cannot write {path}: {cause.strerror}. What was saved before is intact. "
            "Free some space or put the permissions right, then run it again (train.py without --overwrite)."
        ) from None
    finally:
        if partial.is_file():
            partial.unlink()


def _replace(source: Path, path: Path) -> None:
    for _ in range(100):
        try:
            return os.replace(source, path)
        except PermissionError:  # on Windows, while another program reads it: sample.py, or a virus scanner
            time.sleep(0.2)
    os.replace(source, path)


def link(source: Path, path: Path) -> None:
    """Give the file `source` the further name `path`, in one step. Where links are impossible, copy it."""
    partial = path.with_name(path.name + ".tmp")
    partial.unlink(missing_ok=True)
    try:
        os.link(source, partial)
        _replace(partial, path)
    except OSError:
        with replacing(path) as file, open(source, "rb") as original:
            shutil.copyfileobj(original, file)
    partial.unlink(missing_ok=True)  # it stays if both names were one file already


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other writers out of `folder`. The system frees the lock of a killed process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. Choose another --out_dir.") from None
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another run is using {folder}. Wait for it, or choose another --out_dir.") from None
    except (OSError, NotImplementedError):
        note(f"warning: the file system of {folder} has no locks, so nothing keeps a second run out of it")
    try:
        yield
    finally:
        lock.release()
