"""Running llama.cpp's programs on a GGUF file. A test is skipped where they are not on the PATH."""

import http.client
import json
import shutil
import subprocess
from contextlib import closing, suppress

import pytest
from helpers import free_port, wait_until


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


def llama_cpp_replies(model, questions, count, system=""):
    """A greedy conversation with llama-server, in the template that the file holds."""
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp's llama-server is not on the PATH")
    port = free_port()

    def request(path, body=None):
        with suppress(ConnectionError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            response = connection.getresponse()
            return json.load(response) if response.status == 200 else None

    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "512", "-np", "1"]
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), "--jinja", *exact]
    messages = [{"role": "system", "content": system}] if system else []
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: server.poll() is not None or request("/health"))
            for question in questions:
                messages.append({"role": "user", "content": question})
                answer = request("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": count})
                messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        finally:
            server.kill()
    return [message["content"] for message in messages if message["role"] == "assistant"]
