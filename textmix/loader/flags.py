"""The data flags that any absl binary can take, and the data that they describe."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from typing import Any

from absl import flags

from textmix import tfdata
from textmix.cache import directories
from textmix.converters.naming import converter_named, packing_named, parse_lengths
from textmix.core import providers
from textmix.core.errors import TextmixError, choices
from textmix.core.lazy import tf
from textmix.loader import flag_table
from textmix.loader.flag_table import DATA_FLAGS
from textmix.loader.loader import Loader
from textmix.registry import batches
from textmix.runtime.modules import import_modules

_CONVERTER_OPTIONS = ("packing", "overflow", "bos_id")


class _Lengths(flags.ArgumentParser, flags.ArgumentSerializer):
    def parse(self, argument: Any) -> dict[str, int] | None:
        return parse_lengths(self.serialize(argument))

    def serialize(self, value: Any) -> str:
        if not isinstance(value, Mapping):
            return str(value)
        return ",".join(f"{key}={length}" for key, length in value.items())


def _define_lengths(name: str, default: Any, help: str, **options: Any) -> None:
    flags.DEFINE(_Lengths(), name, default, help, serializer=_Lengths(), **options)


def define_flags(
    flag_values: flags.FlagValues = flags.FLAGS, *, without: Collection[str] = (), **defaults: Any
) -> None:
    """Defines the data flags, which `dataset_from_flags` and `loader_from_flags` read.

    Args:
      flag_values: Where to define them.
      without: Flags to leave out, because the binary fixes their values or has its own.
      **defaults: The binary's defaults, such as `batch_size=32`.
    """
    for name in sorted({*without, *defaults} - DATA_FLAGS.keys()):
        raise TextmixError(f"There is no data flag {name!r}. {choices(name, DATA_FLAGS, 'flags')}")
    for name in sorted(defaults.keys() & without):
        raise TextmixError(f"--{name} is left out, so it takes no default. Pass an override.")

    left_out = set(without)
    if "feature_converter" in without:  # Then the binary makes the converter, with its options.
        left_out |= set(_CONVERTER_OPTIONS) - defaults.keys()
    wanted = [name for name in DATA_FLAGS if name not in left_out]
    if taken := [name for name in wanted if name in flag_values]:
        raise TextmixError(
            f"The flags {taken} are defined already. Call define_flags once, and name the "
            f"binary's own flags in without={taken}."
        )

    for name in wanted:
        changes = {"default": defaults[name]} if name in defaults else {}
        if name == "sequence_length":  # A binary reads its value as a dict.
            changes["definer"] = _define_lengths
        flag_table.define(flag_values, name, __name__, **changes)
        flag_values.register_key_flag_for_module(sys.argv[0], flag_values[name])  # For --help.


def _arguments(values: flags.FlagValues, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Acts on the flags that set the process up, and returns the others as arguments."""
    defined = values.flags_by_module_dict().get(__name__, [])
    ours = [flag.name for flag in defined if flag.name in values and values[flag.name] is flag]
    if not ours or not values.is_parsed():
        raise TextmixError(
            "The data flags are not ready. Call textmix.define_flags() at the top of the binary, "
            "and read the data inside the function that absl.app.run calls."
        )
    arguments = {name: flag.default for name, flag in DATA_FLAGS.items()}
    arguments |= {name: values[name].value for name in ours} | dict(overrides)
    folders = arguments.pop("tasks_additional_cache_dirs")
    allow_stale = arguments.pop("allow_stale")
    directories.add_global_cache_dirs(folders, allow_stale=allow_stale)
    if folder := arguments.pop("tfds_data_dir"):
        tfdata.tfds_loader.set_tfds_data_dir_override(folder)
    modules = arguments.pop("module_import")
    import_modules([modules] if isinstance(modules, str) else modules)
    if (name := arguments.pop("mixture_or_task")) is None:
        hint = choices("", [*providers.MIXTURES, *providers.TASKS], "registered names")
        raise TextmixError(f"Name a task or mixture with --mixture_or_task=NAME. {hint}")
    arguments["name"] = provider = providers.find(name)
    features = provider.output_features
    lengths = arguments["sequence_length"]
    given = "sequence_length" in overrides or (lengths and values["sequence_length"].present)
    if lengths and not given:  # A binary's default cannot know which features a task has.
        arguments["sequence_length"] = {
            key: size for key, size in lengths.items() if key in features
        }
    converter = arguments["feature_converter"]
    pack = arguments.pop("pack")
    strategy, overflow, bos_id = (arguments.pop(name) for name in _CONVERTER_OPTIONS)
    if isinstance(converter, str):
        packing = packing_named(strategy, overflow, pack)
        converter = converter_named(converter, features, packing, bos_id)
        arguments["feature_converter"] = converter
    elif strategy or overflow or bos_id is not None:
        raise TextmixError(
            "This binary chooses its own converter, so --packing, --overflow and --bos_id would "
            "change nothing. Leave them out."
        )
    if not pack and arguments["batch_size"] is not None and converter is None:
        raise TextmixError("Batches without a converter are packed. Drop --nopack, or name one.")
    if not arguments["sequence_length"] and (converter or arguments["batch_size"] is not None):
        example = ",".join(f"{key}=512" for key, each in features.items() if not each.aligned_with)
        raise TextmixError(f"Rows need lengths. Pass, for example, --sequence_length={example}.")
    return arguments


def dataset_from_flags(
    flag_values: flags.FlagValues = flags.FLAGS, **overrides: Any
) -> tf.data.Dataset:
    """Imports the modules that the flags name, and returns `get_dataset` of the flags.

    Args:
      flag_values: Where `define_flags` defined them.
      **overrides: Values in place of flags, and other arguments of `get_dataset`.
    """
    return batches.get_dataset(**_arguments(flag_values, overrides))


def loader_from_flags(flag_values: flags.FlagValues = flags.FLAGS, **overrides: Any) -> Loader:
    """Imports the modules that the flags name, and returns the `Loader` of the flags.

    Args:
      flag_values: Where `define_flags` defined them.
      **overrides: Values in place of flags, and other arguments of `Loader`.
    """
    arguments = _arguments(flag_values, overrides)
    if arguments["batch_size"] is None:
        raise TextmixError("A Loader gives batches. Pass --batch_size.")
    return Loader(**arguments)
