"""Putting a model together from model.py and the variants that are switched on."""

import importlib
from dataclasses import fields, make_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from model import ModelConfig, Transformer
from parts.errors import UserError, suggest


def all_variants() -> list[str]:
    return sorted(path.stem for path in (Path(__file__).parents[1] / "variants").glob("[!_]*.py"))


def variant_names(setting: Any) -> list[str]:
    names = setting if isinstance(setting, list | tuple) else str(setting).split(",")
    return sorted({str(name).strip() for name in names} - {""})


def import_variants(setting: Any) -> list[ModuleType]:
    names, known = variant_names(setting), all_variants()
    for name in set(names) - set(known):
        raise UserError(f"there is no variant {name}.{suggest(name, known)} variants/ has: {', '.join(known)}")
    modules = [importlib.import_module(f"variants.{name}") for name in names]
    for name, module in zip(names, modules, strict=True):
        for other, reason in getattr(module, "CONFLICTS", {}).items():
            if other in names:
                raise UserError(f"the variants {name} and {other} do not combine: {reason}. Leave one out.")
    return sorted(modules, key=lambda module: getattr(module, "ORDER", 0))


def variant_settings(variants: Any) -> list[type]:
    return [module.Settings for module in import_variants(variants) if hasattr(module, "Settings")]


def with_variant_settings(schema: type, variants: Any, given: Any = ()) -> type:
    """`schema` and the variants' settings as one dataclass. A `given` key of a variant that is off is an error."""
    extras = variant_settings(variants)
    combined = make_dataclass(schema.__name__, [], bases=(*extras, schema)) if extras else schema
    for key in set(given) - {entry.name for entry in fields(combined)}:
        for name in all_variants():
            if key in {entry.name for entry in fields(with_variant_settings(schema, name))}:
                raise UserError(f"{key} is a setting of the variant {name}. Switch that on with --variants={name}")
    return combined


def shape_keys(variants: Any) -> set[str]:
    """The settings that stored weights depend on. Other numbers, such as dropout or a loss's weight, may change."""
    counts_and_switches = {e.name for e in fields(with_variant_settings(ModelConfig, variants)) if e.type is not float}
    return counts_and_switches - {"activation_checkpointing"} | {"rope_theta", "norm_eps", "variants"}


def build_model(settings: dict[str, Any], weights: dict[str, Any] | None = None) -> Transformer:
    variants = settings.get("variants", "")
    schema = with_variant_settings(ModelConfig, variants)
    try:
        config = schema(**{entry.name: settings[entry.name] for entry in fields(schema) if entry.name in settings})
        model = Transformer(config)
        for module in import_variants(variants):
            module.apply(model, config)
    except ValueError as error:
        raise UserError(str(error)) from None
    if weights is not None:
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            detail = " ".join(str(error).split()[6:])[:300]
            raise UserError(f"the stored weights do not fit the model (was its code edited since?): {detail}") from None
    return model
