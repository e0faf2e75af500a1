"""Which files of a folder are a run's."""

import re
from pathlib import Path

CHECKPOINT_NAME = re.compile(r"(latest|best|recent_\d{8,}|snapshot_\d{8,})\.pt")
STAGING = ".replacement"  # the folder within a run where its replacement grows


def checkpoints_in(folder: Path) -> list[Path]:
    """The files with a checkpoint's name: latest.pt first, and numbered ones newest first."""
    files = sorted((file for file in folder.glob("*.pt") if CHECKPOINT_NAME.fullmatch(file.name)), reverse=True)
    return sorted(files, key=lambda file: file.name != "latest.pt")
