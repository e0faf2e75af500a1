"""Finding a record's fields by name, and judging which of them holds the text."""

import re
from typing import Any

from parts.errors import UserError

_TEXT_FIELDS = ("text", "content", "raw_content", "document", "story")


def _plain(name: Any) -> str:
    return str(name).strip().lower()


def names_text(field: Any) -> bool:
    return _plain(field) in _TEXT_FIELDS


def field_of(record: dict[str, Any], name: str) -> Any:
    """The value under `name`, in whatever letter case."""
    return record[name] if name in record else next((v for k, v in record.items() if _plain(k) == _plain(name)), None)


def choose_text_field(records: list[dict[str, Any]], given: str, domain_field: str, source: object) -> str:
    """Judged from the first few records."""
    columns = list(dict.fromkeys(key for record in records for key in record))
    by_plain_name = {_plain(column): column for column in reversed(columns)}
    listing = f"Its columns are: {', '.join(str(column)[:60] for column in columns)}"
    for name in filter(None, (given, domain_field)):
        if _plain(name) not in by_plain_name:
            raise UserError(f"{source} has no field {name}. {listing}")
    if given:
        return given
    for name in _TEXT_FIELDS:
        if name in by_plain_name:
            return by_plain_name[name]

    def holding(pattern: str, candidates: list[str]) -> list[str]:
        return [c for c in candidates if any(isinstance(r.get(c), str) and re.search(pattern, r[c]) for r in records)]

    wordy = holding(r"[^\W\d]", [column for column in columns if _plain(column) != _plain(domain_field)])
    plausible = (
        wordy if len(wordy) == 1 else holding(r"[^\W\d]\S*\s+\S*[^\W\d]|[^\x00-\x7f]{4}", wordy)
    )  # not ids or labels
    if len(plausible) != 1:
        raise UserError(f"cannot tell which field of {source} is the text: name it with --text_field. {listing}")
    if len(plausible[0].split()) > 3:
        raise UserError(
            f"{source} seems to begin with a record, not a header. Add a first line that names the columns."
        )
    return plausible[0]
