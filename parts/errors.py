"""Messages for people: notes on standard error, and mistakes reported without a traceback."""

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
    """Something the user can put right. The message gives the cause and the way out."""


class DamagedCheckpoint(UserError):
    """A file that cannot be read as a checkpoint. Another checkpoint of the run may still be intact."""


def note(message: str) -> None:
    """Tell the user something, once however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # the terminal may be gone, with a save still to come
            tqdm.write(printable(message), sys.stderr, nolock=True)  # above any progress bar


def command(script: str, *arguments: str) -> str:
    """What to type, in a checkout or with the installed package."""
    program = ["wrenlm", script] if __name__.startswith("wrenlm.") else ["python", f"{script}.py"]
    return quoted(*program, *arguments)


def quoted(*words: str) -> str:
    """The words as a command line for this system's shell: a POSIX one, or Windows' cmd.exe."""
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
    """torch raises a plain RuntimeError for this on the CPU and on Apple's GPUs."""
    is_named = type(error).__name__ in ("MemoryError", "OutOfMemoryError")
    return is_named or any(words in str(error) for words in ("out of memory", "can't allocate memory"))


def printable(text: str) -> str:
    """With control characters spelt out, so that a terminal shows them and does not obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def _explain(error: Exception) -> str | None:
    """The message for an error that is no bug of the program's."""
    if isinstance(error, UserError | OSError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and "extras" in str(error.name).split("."):
        # Where the whole folder is gone, only the import statement says which extra was wanted.
        statement = traceback.extract_tb(error.__traceback__)[-1].line or ""
        if wanted := re.search(r"extras(?:\.\w+)+", statement):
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
    """Run a script's `main` and exit. `should_print` lets one process speak for many."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    status = 0
    try:
        main()
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as in `sample.py | head`
        os._exit(141)
    except Exception as error:
        message, status = _explain(error), 1
        if should_print(message is not None):
            if message is None:
                raise
            print(f"error: {printable(message)}", file=sys.stderr, flush=True)
    # The threads of a Parquet stream left early, or of a process group, can hang or abort the interpreter's shutdown.
    if "datasets" in sys.modules or "WORLD_SIZE" in os.environ:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # spares the shutdown a sweep of all that torch imported
    sys.exit(status)


def import_optional(module: str, purpose: str, package: str = "") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.split(".")[0]
        raise UserError(f"{purpose} needs {package} ({error}). Install it with: pip install {package}") from None


def has_extra(name: str) -> bool:
    """Whether extras/NAME.py is still there, for a speed-up that is used by default."""
    return (Path(__file__).parents[1] / "extras" / f"{name}.py").is_file()


def suggest(word: str, known: Iterable[str]) -> str:
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
