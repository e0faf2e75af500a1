"""Optional features, one to a file or folder. Any of them can be deleted, and so can this whole folder."""

from pathlib import Path


def has_extra(name: str) -> bool:
    """Whether a feature is still here, so that another can use it if it is."""
    return (Path(__file__).parent / f"{name}.py").is_file()
