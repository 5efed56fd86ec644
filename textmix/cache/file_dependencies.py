"""Notes the files that a user's steps read while they are cached, such as a block list.

An audit hook sees each file that Python opens. It counts if a step is on the stack.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from absl import logging

from textmix import files
from textmix.cache import call_graph, identity

# For each path as a step spelled it: the absolute path then, and a digest of the content.
Watched = dict[str, list[str]]

_MOST_FILES = 256
_STEP_CALLERS = ("textmix.preprocessors.python", "textmix.tfdata")  # They call users' code.
_LOADERS = ("importlib._bootstrap", "_frozen_importlib", "linecache", "tokenize")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/", "/usr/share/zoneinfo/", "/etc/ssl/")
_OUTDATED = "changed since it was read"  # Stands for a digest.


class _Opening(NamedTuple):
    """A file's absolute path, its state when it was opened, and the functions that opened it."""

    absolute: str
    state: tuple[int, int]
    callers: frozenset[CodeType]


_ACTIVE: list["Watcher"] = []
_OPENED: dict[str, _Opening] = {}  # By any step in this process, as last seen.
_WRITTEN: set[str] = set()
_LOCK = threading.Lock()


def _state(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def _step_callers(frame: FrameType | None) -> frozenset[CodeType]:
    """Returns the functions through which a step came to a frame, or none if no step did."""
    callers: set[CodeType] = set()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module.startswith(_LOADERS):
            break
        if module.startswith(_STEP_CALLERS) and callers:
            return frozenset(callers)
        if package != "textmix" and package not in sys.stdlib_module_names:
            callers.add(frame.f_code)
        frame = frame.f_back
    return frozenset()


def _is_data(path: str) -> bool:
    if path.endswith((".py", ".pyc")) or "/__pycache__/" in path or call_graph.is_installed(path):
        return False
    return not path.startswith((*_SYSTEM_FOLDERS, f"{files.home()}/"))


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _ACTIVE or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    callers = _step_callers(sys._getframe(1))
    if not callers:
        return

    path = os.fsdecode(arguments[0])
    absolute = os.path.abspath(path)
    if arguments[2] & (os.O_WRONLY | os.O_RDWR):  # A log, or a scratch file.
        if len(_WRITTEN) < 100 * _MOST_FILES:
            _WRITTEN.add(absolute)
    elif _is_data(absolute) and os.path.isfile(absolute) and (state := _state(absolute)):
        for watcher in list(_ACTIVE):
            watcher.note(path, _Opening(absolute, state, callers))


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_hook)


def _content(path: str) -> str | None:
    """Returns a digest of a local file, unless there is none that can be read."""
    try:
        file = files.stores.Disk(path).describe(path)
        return identity.content(file) if file else None
    except OSError:
        return None


class Watcher:
    """Watches the steps of one task.

    Tasks that are watched at once in one process share what is seen, which errs on the safe side.
    """

    def __init__(self, task: str, steps: Iterable[Any]):
        self._task = task
        self._reachable = {function.__code__ for function in call_graph.functions(steps)}
        self._opened: dict[str, _Opening] = {}
        self._digests: dict[tuple[str, tuple[int, int]], str | None] = {}
        self._has_warned = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _LOCK:
            _install_hook()
            _ACTIVE.append(self)
        try:
            yield
        finally:
            with _LOCK:
                _ACTIVE.remove(self)

    def note(self, path: str, opening: _Opening) -> None:
        if path in self._opened or len(self._opened) < _MOST_FILES:
            self._opened[path] = opening
            _OPENED[path] = opening
        elif not self._has_warned:
            self._has_warned = True
            logging.warning(
                "Task %r: its steps read over %d files, and only the first are watched. When "
                "another one changes, give the task a new `version`.",
                self._task,
                _MOST_FILES,
            )

    def _openings(self) -> dict[str, _Opening]:
        """Adds what a function of the steps read earlier in this process, and may have kept."""
        openings = dict(self._opened)
        callers_seen = {code for opening in openings.values() for code in opening.callers}
        for path, opening in list(_OPENED.items()):
            if (opening.callers & self._reachable) - callers_seen:
                openings.setdefault(path, opening)
        return openings

    def watched(self, source_files: Iterable[files.File]) -> Watched:
        """Returns the files that were read so far. Those of the source are watched anyway."""
        openings = self._openings()
        ignored = _WRITTEN | {file.path for file in source_files} if openings else set()
        watched = {}
        for path, (absolute, state, _) in sorted(openings.items()):
            state_now = _state(absolute)
            if absolute in ignored or state_now is None:
                continue
            if (absolute, state) not in self._digests:
                is_same = state_now == state
                self._digests[absolute, state] = _content(absolute) if is_same else _OUTDATED
            if digest := self._digests[absolute, state]:
                watched[path] = [absolute, digest]
        return watched


class Checker:
    """Tells which watched files have changed. It reads each once."""

    def __init__(self) -> None:
        self._content = functools.cache(_content)

    def changed(self, watched: Mapping[str, list[str]]) -> list[str]:
        """A relative path is tried from the current folder first. A missing file is no change."""
        changed_paths = []
        for path, (absolute, digest) in watched.items():
            content = self._content(os.path.abspath(path)) or self._content(absolute)
            if content not in (None, digest):
                changed_paths.append(path)
        return changed_paths
