"""Carries a process's settings, and the user's objects, to worker processes here or on Beam."""

import contextlib
import dataclasses
import importlib
import io
import marshal
import os
import pickle
import re
import types
from typing import Any

import cloudpickle
from absl import flags, logging

from textmix.core.errors import TextmixError

# Module-level dicts that hold settings, as (module, attribute).
_STORAGE = ("fsspec.config", "conf")
_TABLES: list[tuple[str, str]] = [_STORAGE]
_OF_THIS_MACHINE = ("TEXTMIX_HOME", "TEXTMIX_THREADS")
_PLAIN = (str, int, float, bool, list, type(None))
# The names of flags and variables that hold credentials. `eos_token` and `prompt_key` do not.
_SECRET = re.compile(
    r"secret|passw|credential|(api|access|private|account)_?key"
    r"|(^|(auth|access|api|bearer|session|sas|hf|hub|github|textmix|tfds)_)token$",
    re.IGNORECASE,
)
# The storage options that go to other machines. Any other may be a credential.
_HARMLESS_OPTIONS = {
    *("endpoint_url", "region_name", "use_ssl", "verify", "addressing_style", "signature_version"),
    *("project", "account_name", "anon", "requester_pays", "version_aware", "default_location"),
    *("connect_timeout", "read_timeout", "timeout", "max_attempts", "total_max_attempts", "mode"),
    *("default_block_size", "block_size", "max_concurrency", "max_pool_connections"),
    *("ServerSideEncryption", "SSEKMSKeyId", "StorageClass", "ACL", "host", "port", "endpoint"),
}


def share(module: str, attribute: str) -> None:
    """Has workers get a copy of a module's dict, whenever it holds a value other than None."""
    _TABLES.append((module, attribute))


def _global_flags() -> flags.FlagValues:
    return flags.FLAGS


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is flags.FLAGS:  # absl refuses to pickle them, so they stand for the worker's own.
            return _global_flags, ()
        if isinstance(value, types.CodeType):  # cloudpickle drops the file that tracebacks name.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """Pickles a value for a worker. Lambdas, and what a script or notebook defines, go by value."""
    out = io.BytesIO()
    try:
        _Pickler(out).dump(value)
    except Exception as error:  # A user's object may refuse in any way.
        raise TextmixError(
            f"Cannot send the task to a worker process ({type(error).__name__}: {error}). Make "
            "such an object inside the function that uses it, or in a module that can be imported."
        ) from error
    return out.getvalue()


def can_send(value: Any) -> bool:
    """Returns whether a value can go to a worker. If it cannot, the reason is logged."""
    try:
        dumps(value)
    except TextmixError as error:
        logging.warning("Using one process. %s", error)
        return False
    return True


def _flag_values() -> dict[str, bytes]:
    flag_values = {}
    for name in flags.FLAGS:
        flag = flags.FLAGS[name]
        if isinstance(flag.value, _PLAIN) or flag.value is not flag.default:
            with contextlib.suppress(TextmixError):  # Such a flag is undefined in the worker.
                flag_values[name] = dumps(flag.value)
    return flag_values


def _set_flag(name: str, value: Any) -> None:
    if name not in flags.FLAGS:  # It keeps this value, should a module define it later.
        flags.DEFINE_string(name, None, "Set by the parent process.", allow_override=True)
    flag = flags.FLAGS[name]
    if flag.value is not value:
        flag.value = value
    flag.using_default_value = False


def _harmless(options: dict[str, Any]) -> dict[str, Any]:
    """Returns those storage options, at any depth, that are known to be no credential."""
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, dict):
            if inner := _harmless(value):
                kept[name] = inner
        elif name in _HARMLESS_OPTIONS and isinstance(value, str | int | float):
            # A URL may have a user and a password, or a signed query.
            kept[name] = (
                re.sub(r"(?<=://)[^/]*@|\?.*", "", value) if isinstance(value, str) else value
            )
    return kept


def _merge(table: dict[str, Any], into: dict[str, Any]) -> None:
    """Copies a table's values, and keeps the others, such as a worker's own credentials."""
    for name, value in table.items():
        if isinstance(value, dict) and isinstance(into.get(name), dict):
            _merge(value, into[name])
        else:
            into[name] = value


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a process was told: cache folders, TFDS overrides, storage options and absl flags."""

    environment: dict[str, str]
    tables: dict[tuple[str, str], bytes]
    flag_values: dict[str, bytes] | None  # None if the flags were never parsed.

    @classmethod
    def capture(cls) -> "Settings":
        environment = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("TEXTMIX_", "TFDS_")) and name not in _OF_THIS_MACHINE
        }
        tables = {key: getattr(importlib.import_module(key[0]), key[1]) for key in _TABLES}
        used = {k: dumps(t) for k, t in tables.items() if any(v is not None for v in t.values())}
        return cls(environment, used, _flag_values() if flags.FLAGS.is_parsed() else None)

    def without_credentials(self) -> "Settings":
        """Returns the settings for other machines, whose job descriptions others may read."""
        environment = {
            name: value for name, value in self.environment.items() if not _SECRET.search(name)
        }
        tables = dict(self.tables)
        if _STORAGE in tables:
            tables[_STORAGE] = dumps(_harmless(pickle.loads(tables[_STORAGE])))
        flag_values = self.flag_values and {
            name: value for name, value in self.flag_values.items() if not _SECRET.search(name)
        }
        return Settings(environment, tables, flag_values)

    def apply(self) -> None:
        os.environ.update(self.environment)
        if self.flag_values is not None:
            flags.FLAGS.mark_as_parsed()
            for name, value in self.flag_values.items():
                _set_flag(name, pickle.loads(value))
        for (module, attribute), table in self.tables.items():
            _merge(pickle.loads(table), getattr(importlib.import_module(module), attribute))
