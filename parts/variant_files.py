"""Finding and importing the files in variants/."""

from dataclasses import fields
from pathlib import Path
from types import ModuleType

from model import ModelConfig
from parts.errors import UserError
from parts.misspelling import suggest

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
