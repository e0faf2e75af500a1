"""Write text with a trained model, or chat with it. Only the samples go to standard output.

python sample.py --ckpt=out/mine --start="Once upon a time" --temperature=0.8
python sample.py --ckpt=HuggingFaceTB/SmolLM2-135M-Instruct --chat
"""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from configurator import Count, configure
from parts import devices
from parts.checkpoint import model_of, open_checkpoint
from parts.errors import UserError, command, has_extra, note, printable, run_script
from parts.generation import Generator
from parts.sampling import Sampling
from parts.tokenizer import load_tokenizer

_State = TypeVar("_State")


class _Session(Protocol[_State]):
    """The methods that /reset, /save and /restore call. Both Generator and Chat have them."""

    def reset(self) -> None: ...
    def state(self) -> _State: ...
    def restore(self, state: _State) -> None: ...


@dataclass
class Settings(Sampling):
    ckpt: str = "out/stdlib"  # a run folder, a .pt file, or a Hugging Face name or folder
    start: str = ""  # the prompt, or FILE:path to read it from a file
    special_tokens: bool = False  # in the prompt, a name such as <|im_end|> means that token, and is not text
    num_samples: Count = 1  # how many samples to write; they are computed as one batch
    max_new_tokens: Count = 256  # the most tokens to generate for each sample
    stop_at_end: bool = True  # end a sample where its document ends
    seed: Count = 1337  # the same seed gives the same samples
    interactive: bool = False  # read lines from standard input, and continue the text after each
    chat: bool = False  # reply to each line of standard input; with --start, reply to that prompt only
    system: str = ""  # the system message of a chat, or FILE:path
    int8: bool = False  # round the weights to 8 bits: often faster on a CPU, slightly worse
    compile: bool = False  # use torch.compile; its start-up time pays off only for long or many samples
    allow_changed_model: bool = False  # load the weights even if edits to the model have changed its logits
    device: str = "auto"  # cpu, mps, cuda or cuda:N
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"  # the precision of the matmuls
    out_dir: str = ""  # nanoGPT's name for ckpt
    init_from: str = "resume"  # as in nanoGPT: gpt2, gpt2-medium, gpt2-large or gpt2-xl in place of ckpt

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_samples < 1:
            raise ValueError("num_samples must be at least 1")
        if self.system and not self.chat:
            raise ValueError("--system needs --chat")
        if self.chat and (self.interactive or self.special_tokens or not self.stop_at_end):
            raise ValueError("--chat does not combine with --interactive, --special_tokens or --stop_at_end=False")
        if self.chat and self.num_samples > 1 and not self.start:
            raise ValueError("--chat needs --num_samples=1. For several replies, give the question as --start")
        if self.init_from not in ("resume", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"):
            raise ValueError(f"init_from is resume or a GPT-2, as in nanoGPT. Here, write --ckpt={self.init_from}")

        # nanoGPT's --out_dir and --init_from are other ways to give --ckpt.
        nanogpt_ckpt = self.out_dir if self.init_from == "resume" else f"openai-community/{self.init_from}"
        if nanogpt_ckpt:
            if self.ckpt not in (Settings.ckpt, nanogpt_ckpt):
                raise ValueError(f"two models are named, {self.ckpt} and {nanogpt_ckpt}. Give --ckpt alone")
            self.ckpt = nanogpt_ckpt


def _read_text(setting: str) -> str:
    """Return the setting itself, or the file's content if it is FILE:path."""
    if setting.startswith("FILE:"):
        path = Path(setting.removeprefix("FILE:")).expanduser()
        return _require_utf8(path.read_text("utf-8-sig", "surrogateescape"))
    return _require_utf8(setting)


def _require_utf8(text: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeError:
        raise UserError("the prompt is not valid UTF-8. Save it in that encoding.") from None


def _write(text: str) -> None:
    """Print text. Control characters are escaped for a terminal, which would obey them, but not for a file or pipe."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def _print_samples(generator: Generator, prompt: str, stream: Iterator[list[str]]) -> None:
    """Print the first sample as it is generated, and the other samples at the end."""
    _write(prompt)
    start_time = time.perf_counter()
    steps = []  # Each entry is the text that one step added to each sample.
    for texts in stream:
        _write(texts[0])
        steps.append(texts)
    rate = len(steps) / (time.perf_counter() - start_time)
    _write("\n")

    for row in range(1, generator.rows):
        sample = "".join(texts[row] for texts in steps)
        _write(f"{'-' * 40}\n{prompt}{sample}\n")
    note(f"[{len(steps)} tokens, {rate:.0f} a second]")


def _read_lines(session: _Session, respond: Callable[[str], None]) -> None:
    """Pass each line of standard input to `respond`, unless it is a command such as /reset."""
    note("Type a line. /reset forgets the text so far, /save remembers it, /restore goes back, /quit exits.")
    # On Windows a pipe would be read in the ANSI code page, and PowerShell may begin it with a byte order mark.
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]

    saved = session.state()
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        command = line.strip()
        if not line or command == "/quit":
            return
        if command == "/reset":
            session.reset()
        elif command == "/save":
            saved = session.state()
        elif command == "/restore":
            session.restore(saved)
        else:
            try:
                respond(_require_utf8(line.removesuffix("\n")))
            except UserError as error:
                note(f"error: {error}")


def _continue_text(generator: Generator, prompt: str, cfg: Settings) -> None:
    # Warn if the model will not see the prompt as the user may expect.
    tokenizer = generator.tokenizer
    if len(tokenizer.encode(prompt, special_tokens=cfg.special_tokens)) > generator.context:
        note(f"the prompt is longer than the context: the model sees its last {generator.context:,} tokens")
    special_names = [name for name in tokenizer.special_ids if name in prompt]
    if special_names and not cfg.special_tokens:
        note(f"{special_names[0]} in the prompt is read as text. To mean the token, add --special_tokens")

    def respond(text: str) -> None:
        generator.ingest(text, cfg.special_tokens)
        _print_samples(generator, text, generator.stream(cfg.max_new_tokens, cfg.stop_at_end))

    if cfg.interactive:
        generator.ingest(prompt, cfg.special_tokens)
        _read_lines(generator, respond)
    elif not prompt and tokenizer.boundary_id is None and b"\n" in tokenizer.pieces:
        respond("\n")  # The model needs a first token, and this tokenizer has no boundary token.
    else:
        respond(prompt)


def _chat(generator: Generator, question: str, cfg: Settings) -> None:
    from extras.chat.dialogue import Chat

    chat = Chat(generator, _read_text(cfg.system))

    def respond(text: str) -> None:
        _print_samples(generator, "", chat.reply(text, cfg.max_new_tokens))
        if not all(generator.ended):
            note(f"the reply was cut off at --max_new_tokens={cfg.max_new_tokens}")

    if cfg.start:
        respond(question)
    else:
        _read_lines(chat, respond)


def main() -> None:
    cfg = configure(Settings)
    prompt = _read_text(cfg.start)
    device = devices.choose_device(cfg.device)
    dtype = devices.choose_dtype(cfg.dtype, device)

    # Load the model and its tokenizer.
    saved = open_checkpoint(cfg.ckpt)
    model = model_of(saved, cfg.allow_changed_model).to(device)
    tokenizer = load_tokenizer(**saved["tokenizer"])
    if tokenizer.kind == "numbers":
        note("this model's data came without a tokenizer: there is no text for its ids, so they appear as numbers")
    if cfg.chat and not tokenizer.chat_template:
        note("chatting in wrenlm's own template, which a model follows only once it is tuned on conversations")
    is_a_run = "progress" in saved
    del saved  # Free its copy of the weights and the optimizer state.

    # Use the faster decoding in extras/, unless that file was deleted.
    use_cuda_graphs = False
    if cfg.int8 or has_extra("fast_decoding"):
        from extras.fast_decoding import speed_up_decoding

        speed_up_decoding(model, cfg.int8, dtype)
        use_cuda_graphs = device.type == "cuda"

    # Generate the text.
    generator = Generator(
        model, tokenizer, cfg, rows=cfg.num_samples, seed=cfg.seed, fixed_shapes=use_cuda_graphs, compile=cfg.compile
    )
    with devices.autocast(device, dtype):
        if cfg.chat:
            _chat(generator, prompt, cfg)
        else:
            _continue_text(generator, prompt, cfg)
    if is_a_run:
        note(f"to score it: {command('evaluate', f'--ckpt={cfg.ckpt}')}")


if __name__ == "__main__":
    run_script(main)
