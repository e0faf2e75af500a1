"""What happens when torch.compile fails, in training and in sampling alike."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from parts.errors import UserError, note


@contextmanager
def compiler_fallback(insist: bool) -> Iterator[None]:
    """Turns the compiler's failure into a warning, or if the user asked for compiling into a short error."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        problem = f"torch.compile failed ({(str(error).strip() or repr(error)).splitlines()[0]})"
        if insist:
            raise UserError(f"{problem}. Install what it lacks, or pass --compile=False.") from None
        note(f"{problem}; going on without it")
