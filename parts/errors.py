"""Messages for the user. Notes go to standard error, and the user's mistakes are reported without a traceback."""

import gc
import importlib
import os
import re
import shlex
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from tqdm import tqdm


class UserError(Exception):
    """An error that the user can fix. The message says what happened and what to do."""


class DamagedCheckpoint(UserError):
    """A file that cannot be read as a checkpoint. Another checkpoint of the run may still be intact."""


def note(message: str) -> None:
    """Print a message to standard error, on rank 0 only."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # A closed terminal must not stop a run that still has to save.
            tqdm.write(printable(message), sys.stderr, nolock=True)  # This prints above any progress bar.


def command(script: str, *arguments: str) -> str:
    """Return the command line that runs a script, either in a checkout or with the installed package."""
    program = ["wrenlm", script] if __name__.startswith("wrenlm.") else ["python", f"{script}.py"]
    return quoted(*program, *arguments)


def quoted(*words: str) -> str:
    """Join the words into a command line, quoted for a POSIX shell or for Windows' cmd.exe."""
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(map(_quoted_for_cmd, words))


def _quoted_for_cmd(word: str) -> str:
    if re.fullmatch(r"[\w@+=:,./\\-]+", word):
        return word
    # Within double quotes, a quote and the backslashes before one are doubled. A % is only safe outside, after a ^.
    parts = [re.sub(r'(\\+)(?="|$)', r"\1\1", part).replace('"', '""') for part in word.split("%")]
    return "^%".join(f'"{part}"' for part in parts)


def is_out_of_memory(error: BaseException) -> bool:
    """Check the message as well as the type, since torch raises a plain RuntimeError on the CPU and on Apple's GPUs."""
    is_named = type(error).__name__ in ("MemoryError", "OutOfMemoryError")
    return is_named or any(words in str(error) for words in ("out of memory", "can't allocate memory"))


def printable(text: str) -> str:
    """Escape control characters, so that a terminal shows them and does not obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def _explain(error: Exception) -> str | None:
    """Return a message for an error that the user can fix, or None if the error is a bug."""
    if isinstance(error, UserError | OSError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and "extras" in str(error.name).split("."):
        # If the whole folder is gone, only the import statement says which extra was wanted.
        statement = traceback.extract_tb(error.__traceback__)[-1].line or ""
        wanted = re.search(r"extras(?:\.\w+)+", statement)
        if wanted:
            return f"this needs {wanted[0].replace('.', '/')}, which is missing. Restore it, or leave that feature out."
    if isinstance(error, RuntimeError) and "Timed out waiting" in str(error):
        return (
            "another rank did not answer within --timeout_minutes. To find it, run `py-spy dump --pid PID` on every "
            "rank while they wait: the one that hangs is at a different line from the others."
        )
    if is_out_of_memory(error):
        return (
            "out of memory. In training, lower --batch_size and raise --gradient_accumulation_steps by the same "
            "factor (the result stays the same), with --merge_passes=False; or try --activation_checkpointing or a "
            "smaller --block_size. Elsewhere, lower --batch_size or --num_samples."
        )
    return None


def run_script(main: Callable[[], None], should_print: Callable[[bool], bool] = lambda known: True) -> NoReturn:
    """Run a script's `main` and exit. `should_print` decides which rank prints an error."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]

    status = 0
    try:
        main()
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # The reader has closed the pipe, as in `sample.py | head`.
        os._exit(141)
    except Exception as error:
        message = _explain(error)
        status = 1
        if should_print(message is not None):
            if message is None:
                raise
            print(f"error: {printable(message)}", file=sys.stderr, flush=True)

    # Skip Python's shutdown if the threads of an unfinished Parquet stream or a process group could hang or abort it.
    if "datasets" in sys.modules or "WORLD_SIZE" in os.environ:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # The exit is faster if the garbage collector skips everything that torch imported.
    sys.exit(status)


def import_optional(module: str, purpose: str, package: str = "") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.split(".")[0]
        raise UserError(f"{purpose} needs {package} ({error}). Install it with: pip install {package}") from None


def has_extra(name: str) -> bool:
    """Return whether extras/NAME.py exists. A speed-up that is on by default is skipped if its file was deleted."""
    return (Path(__file__).parents[1] / "extras" / f"{name}.py").is_file()


def suggest(word: str, known: Iterable[str]) -> str:
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
