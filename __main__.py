"""The installed command: `wrenlm train ...` is `python train.py ...`, in any folder."""

import runpy
import sys
from pathlib import Path

_COMMANDS = ("prepare", "train", "sample", "evaluate", "export", "plot")


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in _COMMANDS:
        asked_for_help = command in ("--help", "-h")
        usage = f"usage: wrenlm {'|'.join(_COMMANDS)} [config.py ...] [--key=value ...]\nEach command has a --help."
        print(usage, file=sys.stdout if asked_for_help else sys.stderr)
        sys.exit(0 if asked_for_help else 2)
    del sys.argv[1]
    runpy.run_path(str(Path(__file__).with_name(f"{command}.py")), run_name="__main__")


if __name__ == "__main__":
    main()
