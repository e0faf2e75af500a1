"""Running llama.cpp's programs on a GGUF file. A test is skipped where they are not on the PATH."""

import shutil
import subprocess

import pytest


def llama_cpp(program, model, prompt, *options):
    if not shutil.which(program):
        pytest.skip(f"llama.cpp's {program} is not on the PATH")
    (file := model.with_suffix(".txt")).write_bytes(prompt.encode())
    command = [program, "-m", model, "-f", file, "--no-escape", *options]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout.decode()


def llama_cpp_greedy(model, prompt, count):
    exact = ["--temp", "0", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-no-cnv"]
    # On a busy machine it can exit before it has printed everything. Whole output ends with a blank line.
    for _ in range(200):
        text = llama_cpp("llama-completion", model, prompt, "-n", str(count), *exact)
        if text.endswith("\n\n"):
            return text.removesuffix("\n\n").removesuffix(" [end of text]\n")
    pytest.fail(f"llama-completion never finished its output: {text!r}")
