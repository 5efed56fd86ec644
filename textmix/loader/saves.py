"""The files of a loader's saved states: one for each host and step. See docs/resuming.md.

No clock orders them. Each name has three numbers, and the save with the highest is the last:

    launch  a restore takes one more than the highest in the folder
    rewind  how often the loader has since saved a step that was not past its last save
    step

    launch 1   10  20  30  40
    launch 2       20  30          It went back to step 10, and was killed while it saved step 30.
                   ^^              So this is the last whole save.

A save is whole if the files of one timeline cover all lanes. Their launches may differ, because one
host may save before another has restored. Hosts of one launch must agree, though. Once they do not,
all the further saves of that launch are passed over.
"""

import collections
import dataclasses
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from absl import logging

from textmix import files
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.loader import states

_PREFIX = "loader-step-"
# Format 3 has a time in place of the launch. Formats 1 and 2 also name no host and no timeline.
_NAME = re.compile(
    _PREFIX + r"(?P<step>\d+)-lanes-(?P<first>\d+)-(?P<last>\d+)-of-(?P<lanes>\d+)"
    r"(?:-host-(?P<host>\d+)-of-(?P<hosts>\d+)-timeline-(?P<timeline>[0-9a-f]+))?"
    r"(?:-launch-(?P<launch>\d+)-(?P<rewind>\d+)|-at-(?P<written>\d+))\.json"
)
_BEFORE_LAUNCHES = 0  # The launch of all files that have a time.


class NoSave(TextmixError, FileNotFoundError):
    """A folder holds no whole save. With `is_fresh`, the run has never finished one."""

    is_fresh = False


class SaveFile(NamedTuple):
    """What the name of one host's file says. Files sort from the first to the last."""

    launch: int
    written: int
    rewind: int
    step: int
    name: str
    lanes: range
    lane_count: int
    host: int
    host_count: int
    timeline: str


Save = dict[int, SaveFile]  # The file of each lane.


def _parsed(name: str) -> SaveFile | None:
    parts = _NAME.fullmatch(name)
    if parts is None:
        return None
    lane_count = int(parts["lanes"])
    return SaveFile(
        launch=int(parts["launch"] or _BEFORE_LAUNCHES),
        written=int(parts["written"] or 0),
        rewind=int(parts["rewind"] or 0),
        step=int(parts["step"]),
        name=name,
        lanes=range(int(parts["first"]), min(int(parts["last"]) + 1, lane_count)),
        lane_count=lane_count,
        host=int(parts["host"] or 0),
        host_count=int(parts["hosts"] or 0),
        timeline=parts["timeline"] or "",
    )


def _in_launch(file: SaveFile, launch: int) -> SaveFile:
    name = (
        f"{_PREFIX}{file.step:09d}-lanes-{file.lanes[0]}-{file.lanes[-1]}-of-{file.lane_count}"
        f"-host-{file.host}-of-{file.host_count}"
        f"-timeline-{file.timeline}-launch-{launch}-{file.rewind}.json"
    )
    return file._replace(launch=launch, name=name)


def _listed(directory: files.PathLike, step: int | None = None) -> list[SaveFile]:
    """Returns a folder's files, or those of one step, the latest last."""
    prefix = _PREFIX if step is None else f"{_PREFIX}{step:09d}-"
    return sorted(filter(None, map(_parsed, files.names_in(directory, prefix))))


def _grouped(
    listed: Iterable[SaveFile], key: Callable[[SaveFile], Any]
) -> dict[Any, list[SaveFile]]:
    groups = collections.defaultdict(list)
    for file in listed:
        groups[key(file)].append(file)
    return groups


def write_file(path: str, content: bytes) -> None:
    try:
        files.write(path, content)
    except TextmixError:
        raise
    except OSError as error:
        raise TextmixError(f"Cannot write {path}: {error.strerror or error}.") from error


def load(path: str) -> Any:
    text = files.read(path)  # A StorageError is a ValueError, and is no sign of damage.
    try:
        state = json.loads(text)
        states.check(state, "it")
    except (ValueError, RecursionError) as error:
        if "newer textmix" in str(error):
            raise TextmixError(f"{path}: {error}") from None
        reason = str(error).removeprefix("it is damaged: ").rstrip(".")
        raise TextmixError(
            f"{path} is damaged ({reason}). Remove it to restore the save before it."
        ) from error
    return state


def _conflicts(
    together: Sequence[SaveFile], candidates: Iterable[SaveFile]
) -> Iterator[tuple[SaveFile, SaveFile]]:
    """Yields each candidate with each file of another host that it does not agree with.

    `together` are the files of one step. A host that saved that step both before and after a change
    agrees with the hosts that did either.
    """
    timelines = collections.defaultdict(set)
    for file in together:
        timelines[file.host].add(file.timeline)
    for file in candidates:
        for other in together:
            if other.rewind == file.rewind and not timelines[file.host] & timelines[other.host]:
                yield file, other


def _disagreement(directory: files.PathLike, first: SaveFile, second: SaveFile) -> str:
    paths = [files.join(directory, file.name) for file in (first, second)]
    return (
        f"The hosts {first.host} and {second.host} are not of one run, as their saves of step "
        f"{first.step} in {directory} show. {states.disagreement(*map(load, paths))}"
    )


class Folder:
    """The saves that a folder holds at one moment."""

    def __init__(self, directory: files.PathLike):
        if files.is_file(directory):
            raise TextmixError(f"{directory} is a file. Give the folder to which the hosts save.")
        self.directory = directory
        self.files = _listed(directory)

        self._conflicts: list[tuple[SaveFile, SaveFile]] = []
        by_step = _grouped(self.files, lambda file: (file.launch, file.step, file.host_count))
        for together in by_step.values():
            has_several = len({file.timeline for file in together}) > 1
            if has_several and (conflict := next(_conflicts(together, together), None)):
                self._conflicts.append(conflict)

    def _conflict_of(self, file: SaveFile) -> tuple[SaveFile, SaveFile] | None:
        """Returns the files which show that the hosts had drifted apart when this was written."""
        for conflict in self._conflicts:
            first = conflict[0]
            if file.launch == _BEFORE_LAUNCHES:
                is_affected = (file.step, file.host_count) == (first.step, first.host_count)
            else:
                is_affected = file.rewind == first.rewind and file.step >= first.step
            if is_affected and file.launch == first.launch:
                return conflict
        return None

    def _whole_saves(self) -> list[Save]:
        """Returns each save that can be restored, the latest last."""
        saves: dict[Any, Save] = collections.defaultdict(dict)
        for file in self.files:
            if not self._conflict_of(file):
                saves[file.step, file.lane_count, file.timeline] |= dict.fromkeys(file.lanes, file)
        whole = [save for (_, lane_count, _), save in saves.items() if len(save) == lane_count]
        return sorted(whole, key=lambda save: min(save.values()))

    def whole_steps(self) -> list[int]:
        return sorted({save[0].step for save in self._whole_saves()})

    def _went_on_without_a_save(self) -> bool:
        """Returns whether a host saved step after step, as no launch does that dies in a save."""
        counted = [
            file
            for file in self.files
            if file.launch == _BEFORE_LAUNCHES or not self._conflict_of(file)
        ]
        by_host = _grouped(counted, lambda file: (file.launch, file.host))
        return any(len({file.step for file in own}) > 1 for own in by_host.values())

    def _no_save(self, step: int | None, cause: str) -> NoSave:
        which = "no save" if step is None else f"no save of step {step}"
        if whole := self.whole_steps():
            advice = f"Its whole saves are of the steps {whole[-20:]}."
            return NoSave(f"{self.directory} holds {which}. {cause}{advice}")
        if self._went_on_without_a_save():
            steps = len({file.step for file in self.files})
            return NoSave(
                f"{self.directory} holds files of {steps} steps, but none has the files of all "
                f"{self.files[-1].lane_count} lanes of one run. "
                f"{cause or 'Every host must save to one folder that all share.'}".rstrip()
            )
        error = NoSave(
            f"{self.directory} holds {which} that every host finished. {cause}To start afresh "
            "when there is none, pass missing_ok=True."
        )
        error.is_fresh = True
        return error

    def read(self, step: int | None, needed: Callable[[int], Collection[int]]) -> list[Any]:
        """Returns the states of the last whole save, or of the last one of a step.

        `needed` gives the lanes to read, from the number that the save has.
        """
        eligible = [file for file in self.files if step in (None, file.step)]
        cause = ""
        if eligible and (conflict := self._conflict_of(eligible[-1])):
            cause = f"{_disagreement(self.directory, *conflict)} "
            logging.warning("%sThe saves of that launch are passed over from there on.", cause)

        whole = [save for save in self._whole_saves() if step in (None, save[0].step)]
        if not whole:
            raise self._no_save(step, cause)

        save = whole[-1]
        is_migrated = not save[0].timeline  # A migration takes all the lanes along.
        names = {save[lane].name for lane in (save if is_migrated else needed(len(save)))}
        paths = [files.join(self.directory, name) for name in sorted(names)]
        return list(files.map_requests(load, paths, paths))


@dataclasses.dataclass
class _Launch:
    """One loader's saves to one folder.

    Attributes:
      ended: How far each earlier launch had come when this one began, as a rewind and a step.
      last: The file that it wrote last.
    """

    number: int
    ended: dict[int, tuple[int, int]]
    last: SaveFile | None = None

    @classmethod
    def after(cls, earlier: Sequence[SaveFile]) -> "_Launch":
        ended = {file.launch: (file.rewind, file.step) for file in earlier}
        return cls(max(ended, default=_BEFORE_LAUNCHES) + 1, ended)

    def next_file(self, state: Mapping[str, Any], host: ShardInfo) -> SaveFile:
        rewind = 0
        if last := self.last:
            is_same = (state["step"], state["timeline"]) == (last.step, last.timeline)
            goes_on = is_same or state["step"] > last.step
            rewind = last.rewind if goes_on else last.rewind + 1

        lanes = sorted(map(int, state["lanes"]))
        unnamed = SaveFile(
            launch=self.number,
            written=0,
            rewind=rewind,
            step=state["step"],
            name="",
            lanes=range(lanes[0], lanes[-1] + 1),
            lane_count=state["settings"]["lanes"],
            host=host.index,
            host_count=host.num_shards,
            timeline=state["timeline"],
        )
        self.last = _in_launch(unnamed, self.number)
        return self.last

    def is_concurrent(self, file: SaveFile) -> bool:
        """Returns whether a file was written since this launch began, so by one of its hosts."""
        if file.launch == _BEFORE_LAUNCHES:
            return False
        return file.launch not in self.ended or (file.rewind, file.step) > self.ended[file.launch]


class Saver:
    """Writes one host's saves, and compares each with those of the other hosts."""

    def __init__(self, host: ShardInfo):
        self._host = host
        self._launches: dict[str, _Launch] = {}

    def begin_launch(self, folder: Folder) -> None:
        """Has later saves rank above all that a folder holds."""
        self._launches[files.locate(folder.directory)[1]] = _Launch.after(folder.files)

    def _launch(self, directory: files.PathLike) -> _Launch:
        """A loader that never restored from a folder joins its last launch, if that lacks it."""
        key = files.locate(directory)[1]
        if key not in self._launches:
            listed = _listed(directory)
            last = [file for file in listed if file.launch == listed[-1].launch != _BEFORE_LAUNCHES]
            if all(
                file.host_count == self._host.num_shards and file.host != self._host.index
                for file in last
            ):
                listed = listed[: len(listed) - len(last)]
            self._launches[key] = _Launch.after(listed)
        return self._launches[key]

    def write(self, directory: files.PathLike, state: Mapping[str, Any]) -> None:
        """Writes a state, and then raises if another host has saved a different run."""
        launch = self._launch(directory)
        own = launch.next_file(state, self._host)
        content = json.dumps(state, separators=(",", ":")).encode()
        write_file(files.join(directory, own.name), content)
        if own.host_count == 1:
            return

        # Each host writes before it looks, so at least one of any two sees the other's file.
        together = [
            file
            for file in _listed(directory, own.step)
            if file.host_count == own.host_count and launch.is_concurrent(file)
        ]
        for _, other in _conflicts([own, *together], [own]):
            if other.launch != own.launch:  # A restore must find the conflict in either launch.
                theirs = files.read(files.join(directory, other.name))
                write_file(files.join(directory, _in_launch(other, own.launch).name), theirs)
                write_file(files.join(directory, _in_launch(own, other.launch).name), content)
            raise TextmixError(
                f"{_disagreement(directory, other, own)} Restart all hosts: restore passes over "
                "this save."
            )
