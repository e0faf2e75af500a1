"""The Modelfile with which Ollama takes in a GGUF: `ollama create NAME -f NAME.Modelfile`."""

import json
import zlib
from pathlib import Path

from parts.errors import UserError, note
from parts.interop.exporters import Export
from parts.tokenizers.chat import Message, render

_SLOT = "\ue000"  # stands in for a message's text


def write(export: Export, gguf_path: Path) -> None:
    try:
        template = _go_template(export) if export.chat_template else "{{ .Prompt }}"
    except (UserError, ValueError):
        note("warning: the chat template cannot be put in Ollama's terms. Write the Modelfile's TEMPLATE yourself.")
        template = "{{ .Prompt }}"
    lines = [f'FROM "./{gguf_path.name}"', f'TEMPLATE """{template}"""']
    lines.append("PARAMETER repeat_penalty 1")  # as in sample.py
    body = "".join(line + "\n" for line in lines).encode()
    _beside(gguf_path).write_bytes(_first_line(body) + b"\n" + body)


def own_files(gguf_path: Path) -> set[Path]:
    """The Modelfile, unless somebody has edited it."""
    path = _beside(gguf_path)
    if not path.is_file():
        return set()
    first_line, _, body = path.read_bytes().partition(b"\n")
    return {path} if first_line == _first_line(body) else set()


def _beside(gguf_path: Path) -> Path:
    return gguf_path.with_name(gguf_path.name.removesuffix(".gguf") + ".Modelfile")


def _first_line(body: bytes) -> bytes:
    return b"# Written by wrenlm's export.py; checksum %08x" % zlib.crc32(body)


def _go_template(export: Export) -> str:
    """Ollama reads no jinja. So see what the chat template writes around the messages, and say that in Go's way."""
    opening, ask = _around(export, "user")
    _, before_reply, after_reply, _ = _around(export, "user", "assistant", "user")
    try:
        before_system, after_system, _ = _around(export, "system", "user")
    except (UserError, ValueError):  # some templates take no system message
        before_system, after_system = opening, '{{ "\\n\\n" }}'
    parts = [
        "{{ if .System }}" + before_system + "{{ .System }}" + after_system + "{{ else }}" + opening + "{{ end }}",
        "{{ range $i, $message := .Messages }}",
        '{{ if eq .Role "user" }}{{ .Content }}',
        "{{ if eq (len (slice $.Messages $i)) 1 }}" + ask + "{{ else }}" + before_reply + "{{ end }}",  # the last?
        '{{ else if eq .Role "assistant" }}{{ .Content }}' + after_reply + "{{ end }}",
        "{{ end }}",
    ]
    return "".join(parts)


def _around(export: Export, *roles: str) -> list[str]:
    """The texts before, between and after such messages, each as a literal of Go's templates."""
    tokenizer = export.tokenizer
    text = render(tokenizer, [Message(role=role, content=_SLOT) for role in roles], ask_for_reply=True)
    for name, index in tokenizer.special_ids.items():
        if index == tokenizer.boundary_id:  # Ollama puts it in itself
            text = text.removeprefix(name)
    return ["{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in text.split(_SLOT)]
