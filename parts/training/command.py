"""From train.py's command line, and whatever the run starts from, to its settings."""

from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Annotated, TypeVar

from configurator import Values, build, check, marked, read_arguments
from model import ModelConfig
from parts.data.batches import Data
from parts.errors import note

if TYPE_CHECKING:
    from parts.training.start import Start

_T = TypeVar("_T")
_Settings = TypeVar("_Settings", bound=ModelConfig)
Once = Annotated[_T, "once"]  # a setting of one command, which is never stored
_SPELT_IN_SEVERAL_WAYS = {"variants", "init_from", "resume", "resume_from", "wandb_project", "wandb_run_name"}


def read_command(schema: type[_Settings]) -> tuple[Values, _Settings]:
    """The settings given, and the defaults with those that say where to start. Stored settings may yet join them."""
    given = read_arguments(schema)
    given |= check(schema, {key: given[key] for key in given.keys() & _names(schema)})
    if given.keys() - (_names(schema) - _SPELT_IN_SEVERAL_WAYS):
        from parts.training.spellings import in_our_terms

        given = in_our_terms(given, _names(schema))
    if [key for key in given if key in ("epochs", "max_iters")][-1:] == ["max_iters"]:
        given["epochs"] = 0.0  # of the two ways to give the length, the later counts
    first_needed = marked(schema, "once") | {"device", "timeout_minutes", "out_dir", "init_from", "fsdp", "keep_last"}
    return given, build(schema, {key: given[key] for key in given.keys() & first_needed})


def resolve(schema: type[_Settings], values: Values) -> _Settings:
    if values.get("variants") or values.keys() - _names(schema):
        from parts.assembly import schema_for

        schema = schema_for(schema, values)
    return build(schema, values)


def settle(schema: type[_Settings], values: Values, data: Data, start: "Start | None") -> _Settings:
    """With the settings that follow from the data. An imported model may have more rows than its tokenizer has ids."""
    vocab_size = start.origin["settings"]["vocab_size"] if start else data.tokenizer.vocab_size
    if values.get("vocab_size", vocab_size) != vocab_size:
        note(f"vocab_size comes from the dataset and is {vocab_size}; prepare.py's --vocab_size sets it")
    from_data = {"vocab_size": vocab_size, "n_source": len(data.sources), "max_iters": data.total_steps}
    return resolve(schema, values | from_data)


def followed(cfg: ModelConfig, values: Values, start: "Start | None") -> list[str]:
    """The settings that follow others, as min_lr follows learning_rate."""
    before = start.followed if start else set()
    return [key.name for key in fields(cfg) if values.get(key.name, key.default) is None or key.name in before]


def stored_settings(cfg: ModelConfig) -> Values:
    once = marked(type(cfg), "once")
    return {key: value for key, value in asdict(cfg).items() if key not in once}


def _names(schema: type) -> set[str]:
    return {entry.name for entry in fields(schema)}
