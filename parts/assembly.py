"""Putting a model together from model.py and the variants that are switched on."""

from dataclasses import fields, make_dataclass
from pathlib import Path
from types import ModuleType

from torch import Tensor

from configurator import Values
from model import ModelConfig, Transformer
from parts.errors import UserError, suggest


def with_variant_settings(schema: type, variants: str | list[str]) -> type:
    """`schema` and the variants' settings as one dataclass."""
    extras = [module.Settings for module in import_variants(variants) if hasattr(module, "Settings")]
    return make_dataclass(schema.__name__, [], bases=(*extras, schema)) if extras else schema


def schema_for(schema: type, values: Values) -> type:
    """The same for the variants in `values`, with an error if they set something of a variant that is off."""
    schema = with_variant_settings(schema, values.get("variants", ""))
    if unknown := values.keys() - {entry.name for entry in fields(schema)}:
        refuse_settings_of_variants(unknown)
    return schema


def model_settings(variants: str | list[str]) -> list[str]:
    return [entry.name for entry in fields(with_variant_settings(ModelConfig, variants))]


def build_model(settings: Values, weights: dict[str, Tensor] | None = None, added: str | list[str] = "") -> Transformer:
    """With stored `weights`, if any. The variants that are `added` to a trained model are applied on top of those."""
    variants = settings.get("variants", "")
    schema, late = with_variant_settings(ModelConfig, variants), import_variants(added)
    try:
        config = schema(**{key: settings[key] for key in model_settings(variants) if key in settings})
        model = Transformer(config)
        for module in import_variants(variants):
            if module not in late:
                module.apply(model, config)
        if not model.embedding.weight.is_meta:
            model.init_weights()
        if weights is not None:
            _load_weights(model, weights)
        for module in late:
            module.apply(model, config)
    except ValueError as error:
        raise UserError(str(error)) from None
    return model


def _load_weights(model: Transformer, weights: dict[str, Tensor]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        detail = " ".join(str(error).partition("\n")[2].split())[:300]
        raise UserError(f"the stored weights do not fit the model (was its code edited since?): {detail}") from None


Names = str | list[str] | tuple[str, ...]  # of variants: a list, or one text with commas


def all_variants() -> list[str]:
    return sorted(path.stem for path in (Path(__file__).parents[1] / "variants").glob("[!_]*.py"))


def variant_names(variants: Names) -> list[str]:
    names = variants if isinstance(variants, list | tuple) else str(variants).split(",")
    return sorted({str(name).strip() for name in names} - {""})


def import_variants(variants: Names) -> list[ModuleType]:
    """In the order in which they are applied."""
    modules, known = {}, all_variants()
    for name in variant_names(variants):
        if name not in known:
            raise UserError(f"there is no variant {name}.{suggest(name, known)} variants/ has: {', '.join(known)}")
        modules[name] = __import__(f"variants.{name}", fromlist=["apply"])  # the installed library redirects this
    for name, module in modules.items():
        for other, reason in getattr(module, "CONFLICTS", {}).items():
            if other in modules:
                raise UserError(f"the variants {name} and {other} do not combine: {reason}. Leave one out.")
    return sorted(modules.values(), key=lambda module: getattr(module, "ORDER", 0))


def settings_by_variant() -> dict[str, type]:
    modules = {name: import_variants(name)[0] for name in all_variants()}
    return {name: getattr(module, "Settings", ModelConfig) for name, module in modules.items()}


def refuse_settings_of_variants(keys: set[str]) -> None:
    """`keys` are not settings of this run. Say so if one belongs to a variant that is off."""
    for name, schema in settings_by_variant().items():
        for entry in fields(schema):
            if entry.name in keys:
                raise UserError(
                    f"{entry.name} is a setting of the variant {name}. Switch that on with --variants={name}"
                )
