"""Imports the modules in which users register their tasks. This needs no TensorFlow."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from textmix.core.errors import TextmixError


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def import_modules(names: Sequence[str]) -> list[str]:
    """Imports modules by name or by path, and returns their names."""
    _search_first(os.getcwd())
    imported = []
    for name in [part.strip() for each in names for part in each.split(",") if part.strip()]:
        if name.endswith(".py"):
            _search_first(str(Path(name).resolve().parent))
        imported.append(Path(name).stem if name.endswith(".py") else name)
        try:
            importlib.import_module(imported[-1])
        except ModuleNotFoundError as error:
            if not f"{imported[-1]}.".startswith(f"{error.name}."):
                raise
            raise TextmixError(
                f"Cannot find the module {name!r}. Give its path, or run from its folder."
            ) from error
    return imported
