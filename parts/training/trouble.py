"""What to tell the user when a run goes wrong. A warning that does not apply is ""."""

import shlex
from pathlib import Path

from parts.errors import UserError
from parts.training.folder import RunFolder
from parts.training.progress import Progress


def ruin(loss: float, worse_than_guessing: float, progress: Progress, folder: Path) -> str:
    if loss > 1.25 * progress.best_loss + 0.1:
        back = shlex.quote(f"--resume_from={folder / 'best.pt'}")
        return (
            f"warning: val_loss {loss:.4f} is far worse than the best, {progress.best_loss:.4f} at step "
            f"{progress.best_step}. To go back, run with {back} and a lower --learning_rate."
        )
    if loss > worse_than_guessing:
        return f"warning: val_loss {loss:.4f} is worse than guessing. Start again with a lower --learning_rate."
    return ""


def memorising(evaluations: list[dict[str, float]]) -> str:
    """From the last three."""
    val, train = ([each[key] for each in evaluations] for key in ("val_loss", "train_loss"))
    if len(val) == 3 and val[0] < val[1] < val[2] and train[0] > train[1] > train[2]:
        return "val_loss rises while train_loss falls: the model is memorising. Add text or --dropout."
    return ""


def divergence(step: int, folder: RunFolder) -> UserError:
    folder.close(finished=False)
    way_on = "--resume and " if (folder.current / "latest.pt").exists() else ""
    return UserError(
        f"training diverged: at step {step} the loss or gradients are not finite, so those weights were not saved. "
        f"Run again with {way_on}a lower --learning_rate; --z_loss or --dtype=float32 may help too."
    )
