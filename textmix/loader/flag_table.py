"""The data flags, which the `textmix` command and `define_flags` share. Importing this is quick."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from absl import flags

from textmix.converters.names import NAMES
from textmix.schedule.options import OVERFLOWS, STRATEGIES


@dataclasses.dataclass(frozen=True)
class Flag:
    """A flag. `definer` is a function of absl's, such as `DEFINE_string`."""

    definer: Callable[..., Any]
    default: Any
    help: str


def _one_of(values: Any) -> Callable[..., Any]:
    return functools.partial(flags.DEFINE_enum, enum_values=values)


def _at_least(lower_bound: int) -> Callable[..., Any]:
    return functools.partial(flags.DEFINE_integer, lower_bound=lower_bound)


# A default of None leaves the choice to the library.
DATA_FLAGS = {
    "module_import": Flag(
        flags.DEFINE_multi_string, [], "A module or .py file that registers tasks."
    ),
    "mixture_or_task": Flag(flags.DEFINE_string, None, "The name of a task or mixture."),
    "split": Flag(flags.DEFINE_string, "train", "The split to read."),
    "sequence_length": Flag(flags.DEFINE_string, None, "2048, or inputs=512,targets=114."),
    "batch_size": Flag(_at_least(1), None, "The rows of a global batch."),
    "feature_converter": Flag(
        _one_of(NAMES), "auto", "What makes the rows. auto: enc_dec with inputs, and else lm."
    ),
    "pack": Flag(flags.DEFINE_bool, True, "Let the converter put several examples in a row."),
    "packing": Flag(_one_of(STRATEGIES), None, "How rows are packed. Default: best_fit."),
    "overflow": Flag(
        _one_of(OVERFLOWS),
        None,
        "What becomes of a long example. Default: split plain documents, and truncate others.",
    ),
    "bos_id": Flag(
        _at_least(0),
        None,
        "The token that starts a decoder's inputs. Default: the vocabulary's BOS, pad id or EOS.",
    ),
    "shuffle": Flag(flags.DEFINE_bool, True, "Shuffle, anew in each epoch."),
    "seed": Flag(flags.DEFINE_integer, 0, "Seeds the order and the random steps."),
    "num_epochs": Flag(_at_least(1), None, "How many passes to make. Without a number, endless."),
    "use_cached": Flag(flags.DEFINE_bool, False, "Read the tasks' caches."),
    "tasks_additional_cache_dirs": Flag(flags.DEFINE_list, [], "Folders that hold caches."),
    "allow_stale": Flag(flags.DEFINE_bool, False, "Read those caches even if they are stale."),
    "tfds_data_dir": Flag(flags.DEFINE_string, None, "Replaces each TFDS source's directory."),
}


def define(flag_values: flags.FlagValues, name: str, module_name: str, **changes: Any) -> None:
    """Defines a flag of the table. `changes` replace fields of its `Flag`, such as `default`."""
    flag = dataclasses.replace(DATA_FLAGS[name], **changes)
    flag.definer(
        name, flag.default, help=flag.help, flag_values=flag_values, module_name=module_name
    )
