"""The shipped sweep files."""

from pathlib import Path

from planner.errors import InputError, did_you_mean


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def recipe(name: str) -> Path:
    """The recipe of this name, with or without `.yaml`."""
    stem = name.lower().removesuffix(".yaml").removesuffix(".yml")
    if stem not in recipes():
        hint = did_you_mean(stem, recipes())
        known = ", ".join(recipes())
        raise InputError(f"There is no file or recipe {name!r}.{hint} The recipes are: {known}.")
    return recipes()[stem]
