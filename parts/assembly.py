"""Builds a model from model.py and the variants that are switched on."""

from collections.abc import Iterator
from dataclasses import fields, make_dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from torch import Tensor

import variants
from configurator import Values
from model import ModelConfig, Transformer
from parts.errors import UserError, suggest

Names = str | list[str] | tuple[str, ...]  # variant names, as a list or as one comma-separated string


def all_variants() -> list[str]:
    return sorted(path.stem for path in Path(variants.__file__).parent.glob("[!_]*.py"))


def variant_names(names: Names) -> list[str]:
    names = names if isinstance(names, list | tuple) else str(names).split(",")
    return sorted({str(name).strip() for name in names} - {""})


def import_variants(names: Names) -> list[ModuleType]:
    """Import the variants, refuse any that conflict, and return them in the order in which they are applied."""
    known = all_variants()
    modules = {}
    for name in variant_names(names):
        if name not in known:
            raise UserError(f"there is no variant {name}.{suggest(name, known)} variants/ has: {', '.join(known)}")
        modules[name] = import_module(f"{variants.__name__}.{name}")
    for name, module in modules.items():
        for other, reason in getattr(module, "CONFLICTS", {}).items():
            if other in modules:
                raise UserError(f"the variants {name} and {other} cannot be combined: {reason}. Leave one out.")
    return sorted(modules.values(), key=lambda module: getattr(module, "ORDER", 0))


def variants_marked(names: Names, mark: str) -> list[str]:
    """Return the variants whose file sets `mark`, such as TRAINING_ONLY."""
    return [name for name in variant_names(names) if getattr(import_variants(name)[0], mark, False)]


def settings_of_variants() -> Iterator[tuple[str, type]]:
    """Yield each variant's name and Settings class. A variant is imported only when the loop reaches it."""
    return ((name, getattr(import_variants(name)[0], "Settings", ModelConfig)) for name in all_variants())


def with_variant_settings(schema: type, names: Names) -> type:
    """Combine `schema` and the variants' Settings classes into one dataclass."""
    variant_schemas = [module.Settings for module in import_variants(names) if hasattr(module, "Settings")]
    if not variant_schemas:
        return schema
    return make_dataclass(schema.__name__, [], bases=(*variant_schemas, schema))


def model_settings(names: Names) -> list[str]:
    return [entry.name for entry in fields(with_variant_settings(ModelConfig, names))]


def build_model(settings: Values, weights: dict[str, Tensor] | None = None, added: Names = ()) -> Transformer:
    """Build the model and load `weights`, if given. Variants `added` to a trained model are applied after loading."""
    names = settings.get("variants", "")
    schema = with_variant_settings(ModelConfig, names)
    added_variants = import_variants(added)
    try:
        config = schema(**{key: settings[key] for key in model_settings(names) if key in settings})
        model = Transformer(config)
        for module in import_variants(names):
            if module not in added_variants:
                module.apply(model, config)
        if not model.embedding.weight.is_meta:
            model.init_weights()
        if weights is not None:
            load_weights(model, weights)
        for module in added_variants:
            module.apply(model, config)
    except ValueError as error:
        raise UserError(str(error)) from None
    return model


def load_weights(model: Transformer, weights: dict[str, Tensor]) -> None:
    check_weights_fit(model, weights)
    model.load_state_dict(weights)


def check_weights_fit(model: Transformer, weights: dict[str, Tensor]) -> None:
    """Refuse stored weights whose names or shapes are not the model's."""
    expected = model.state_dict()
    problems = [f"{name} is missing" for name in expected if name not in weights]
    for name, stored in weights.items():
        if name not in expected:
            problems.append(f"{name} is unexpected")
        elif isinstance(stored, Tensor) and stored.shape != expected[name].shape:
            problems.append(f"{name} has shape {tuple(stored.shape)}, not {tuple(expected[name].shape)}")
    if problems:
        raise UserError(f"the stored weights do not fit the model (was its code edited?): {'; '.join(problems[:4])}")
