"""Atomic file writes, so that a killed process or a full disk loses nothing, and a lock for a folder."""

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

Checkpoint = dict[str, Any]  # train.py shows its keys. read_checkpoint adds the key "file".


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file, which replaces `path` only when it is complete and flushed to disk."""
    partial = path.with_name(path.name + ".tmp")
    try:
        partial.unlink(missing_ok=True)  # A leftover from a killed process may be a hard link to a file in use.
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps the OSError.
        if not isinstance(cause, OSError):
            raise
        raise UserError(
            f"cannot write {path}: {cause.strerror}. What was saved before is intact. "
            "Free some space or fix the permissions, and run the same command again."
        ) from None
    finally:
        if partial.is_file():
            partial.unlink()


def _replace(source: Path, path: Path) -> None:
    """Call os.replace, and retry for 20 seconds if permission is denied."""
    for _ in range(100):
        try:
            return os.replace(source, path)
        except PermissionError:  # Windows refuses while another program, such as a virus scanner, reads the file.
            time.sleep(0.2)
    os.replace(source, path)


def link(source: Path, path: Path) -> None:
    """Atomically make `path` a hard link to `source`. If the file system has no hard links, copy the file."""
    partial = path.with_name(path.name + ".tmp")
    partial.unlink(missing_ok=True)
    try:
        os.link(source, partial)
        _replace(partial, path)
    except OSError:
        with replacing(path) as file, open(source, "rb") as original:
            shutil.copyfileobj(original, file)
    partial.unlink(missing_ok=True)  # os.replace leaves it behind if both names were already the same file.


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
