"""The `textmix` command."""

import contextlib
import importlib
import importlib.machinery
import importlib.metadata
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from logging import Formatter
from pathlib import Path
from types import ModuleType
from typing import Any

from absl import flags, logging

import textmix
from textmix.cli.options import COMMANDS
from textmix.core.errors import TextmixError, choices
from textmix.runtime.modules import import_modules

_HELP = {"-h", "--help", "--helpshort", "--helpfull"}


def _usage() -> str:
    rows = [f"  {name:<13}{command.summary}" for name, command in COMMANDS.items()]
    hint = "`textmix COMMAND --help` lists a command's flags."
    return "\n".join(["Usage: textmix COMMAND [--flag=value ...]", "", *rows, "", hint])


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hides what native code writes to standard error, which no setting turns off."""
    saved = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)


class _QuietTensorFlow:
    """An import hook that silences TensorFlow's start, at whatever point a task first needs it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "tensorflow" else None
        if spec:
            spec.loader.exec_module = _silenced()(spec.loader.exec_module)
        return spec


def _load(module: str) -> ModuleType:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Should a task need TensorFlow, it takes no GPU.
    if "tensorflow" not in sys.modules:
        sys.meta_path.insert(0, _QuietTensorFlow())
    loaded = importlib.import_module(f"textmix.cli.{module}")
    logging.use_absl_handler()
    logging.get_absl_handler().setFormatter(Formatter("%(message)s"))
    return loaded


def _set_up(values: flags.FlagValues) -> None:

    textmix.add_global_cache_dirs(
        values.tasks_additional_cache_dirs, allow_stale=values.allow_stale
    )
    if values.tfds_data_dir:
        textmix.set_tfds_data_dir_override(values.tfds_data_dir)
    values["module_import"].value = import_modules(values.module_import or ["textmix_tasks.demo"])


def _parse_rest(rest: list[str], values: flags.FlagValues) -> None:
    """Gives the other flags to those that the user's modules define."""
    try:
        words = flags.FLAGS(rest)[1:]
    except flags.UnrecognizedFlagError as error:
        hint = choices(error.flagname, values, "flags")
        raise TextmixError(f"Unknown flag --{error.flagname}. {hint}") from None
    if words:
        raise TextmixError(f"Unexpected argument {words[0]!r}. Write flags as --name=value.")


def _message(error: Exception) -> str:
    """Describes an error in a line or two, with the place in the user's code if it is there."""
    if isinstance(error, flags.Error):
        return str(error)
    describe = importlib.import_module("textmix.core.steps").describe
    ours = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(ours)]
    return (f"{own[-1].filename}, line {own[-1].lineno}: " if own else "") + describe(error)


def main(arguments: Sequence[str]) -> int:
    name = arguments[0] if arguments else "help"
    if name in {*_HELP, "help", "--version"}:
        print(importlib.metadata.version("textmix") if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        print(f"Unknown command {name!r}. {choices(name, COMMANDS, 'commands')}", file=sys.stderr)
        return 2
    command = COMMANDS[name]
    values = flags.FlagValues()
    flags.DEFINE_bool("debug", False, "Show an error's traceback.", flag_values=values)
    for define in command.definers:
        define(values)
    if _HELP.intersection(arguments):
        listed = values.module_help("textmix.cli.options").partition(":\n")[2]
        print(f"textmix {name}: {command.summary}\n\n{listed}")
        return 0
    try:
        rest = values([name, *arguments[1:]], known_only=True)
        module = _load(command.module)
        if "module_import" in values:
            _set_up(values)
        _parse_rest(rest, values)
        module.run(values)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except Exception as error:
        if values["debug"].value:
            raise
        print(f"textmix {name}: {_message(error)}", file=sys.stderr)
        return 2 if isinstance(error, flags.Error) else 1
    return 0


def run() -> None:
    sys.exit(main(sys.argv[1:]))
