"""Moves some lanes through a run's log, to any step. Nothing here fills a row."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from textmix.compiler.version_history import Join
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.engine.engine import Engine
from textmix.loader.log import Change, Log, Phase
from textmix.loader.runs import Run
from textmix.migrations import nested_versions
from textmix.readers import version_streams
from textmix.schedule import states
from textmix.schedule.lanes import Clock, Lane, Placed, Position
from textmix.schedule.mixing import NEVER
from textmix.schedule.states import LaneState

_SNAPSHOTS = 32  # How many earlier points are kept.
_FIRST_SNAPSHOT_EVERY = 256
_REPLAYED_POSITIONS = 1 << 25  # How many a replay schedules at a time.

LaneStates = Mapping[int, LaneState]
Mapper = Callable[..., Any]  # Like `map`.


@dataclasses.dataclass(frozen=True, eq=False)
class Point:
    """Where some lanes are before a step. It never changes.

    Attributes:
      phase, engine: Those that hold at the step.
      lanes, positions: By the lane's number.
      last_rows: After this many steps, none of these lanes has had a row.
    """

    step: int
    phase: Phase
    engine: Engine
    lanes: Mapping[int, Lane]
    positions: Mapping[int, Position]
    last_rows: int

    def states(self) -> dict[int, LaneState]:
        return {
            number: states.save(self.lanes[number], at) for number, at in self.positions.items()
        }


def _with_join(state: LaneState, task: str, joins: Sequence[Join]) -> LaneState:
    """Returns a lane's state once the last of some versions of a task's cache has joined."""
    join = joins[-1]
    by_name = dict(state["tasks"])
    for name in sorted(by_name.keys() | join.epochs.keys()):
        if name.partition(" (")[0] != task:  # A task that is reached twice has two names.
            continue
        saved = by_name.get(name)
        progress = states.progress_of(saved)
        if join.is_nested:
            replayed = progress.drawn_since_bookmark
            epoch = join.epochs.get(name, 0)
            nested = nested_versions.joining(
                progress.bookmark.state, replayed, progress.next, epoch
            )
            bookmark = progress.bookmark._replace(state=nested)
        else:
            bookmark = version_streams.joining(progress.bookmark, len(joins), progress.next)
        progress = dataclasses.replace(progress, bookmark=bookmark)
        by_name[name] = states.task_state(progress, saved["counts"] if saved else {})
    return state | {"tasks": by_name}


class Snapshot(NamedTuple):
    """Names a point of any timeline of a run."""

    step: int
    phase: int  # Its index.
    digest: str


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline:
    """A run with one log. A change makes a new timeline.

    Attributes:
      origin: The lanes at the log's first step, if the run was migrated there.
      snapshots: The states of some lanes at some points. They only save time.
      names_documents: Whether the pieces of its lanes have their `DOCUMENT`.
    """

    run: Run
    log: Log
    origin: LaneStates | None = None
    snapshots: dict[Snapshot, LaneStates] = dataclasses.field(default_factory=dict)
    names_documents: bool = False

    def _engine(self, phase: Phase) -> Engine:
        engine = self.run.engine(phase)
        return engine.with_ids if self.names_documents else engine

    @property
    def first_step(self) -> int:
        return self.log.phases[0].step

    def branched(self, step: int, phase: Phase, change: Change) -> Timeline:
        """Returns the timeline with a change at a step of a phase, in place of any later ones."""
        return dataclasses.replace(self, log=self.log.branched(phase, {"step": step, **change}))

    def after_change(self, state: LaneState, phase: Phase) -> LaneState:
        """Returns a lane's state after the change that begins a phase. No account is reset."""
        state = states.given_back(state)
        if "rates" in self.log.changes[phase.index]:
            state["steered"] = phase.rates is not None
        for task in self.log.changes[phase.index].get("joins", ()):
            state = _with_join(state, task, phase.joins[task])
        return state

    def opened(
        self, step: int, phase: Phase, lane_states: LaneStates, lengths_only: bool = False
    ) -> Point:
        """Returns the point of some saved lanes, with readers of its own. See `Engine.lane`."""
        engine = self._engine(phase)
        lanes = {}
        positions = {}
        for number, state in lane_states.items():
            lanes[number] = engine.lane(ShardInfo(number, self.run.lanes), lengths_only)
            positions[number] = states.resume(lanes[number], state, phase.rates, step=step)
        return Point(step, phase, engine, lanes, positions, step)

    def moved(
        self, point: Point, steps: int, mapper: Mapper = map
    ) -> tuple[dict[int, Placed], Point]:
        """Schedules some steps within one phase."""
        step_rows = self.run.lane_rows(point.phase)
        clock = Clock(point.step * step_rows, step_rows)

        def advance(number: int) -> tuple[Placed, Position]:
            lane = point.lanes[number]
            position = point.positions[number]
            return point.engine.advance(lane, position, steps * step_rows, clock=clock)

        placed = {}
        positions = {}
        for number, result in zip(point.lanes, mapper(advance, point.lanes), strict=True):
            placed[number], positions[number] = result

        most_rows = max((each.rows for each in placed.values()), default=0)
        last_rows = point.step + -(-most_rows // step_rows) if most_rows else point.last_rows
        after = dataclasses.replace(
            point, step=point.step + steps, positions=positions, last_rows=last_rows
        )
        return placed, after

    def steps_in_phase(self, point: Point) -> int:
        """Returns how many steps are left before the next change."""
        following = self.log.following(point.phase)
        return following.step - point.step if following else NEVER

    def settled(self, point: Point, lengths_only: bool = False) -> Point:
        """Applies the changes that are due at a point's step."""
        while self.steps_in_phase(point) == 0:
            phase = self.log.phases[point.phase.index + 1]
            change = self.log.changes[phase.index]
            if "skip" in change:
                point = self._skipped(point, phase, change["skip"], lengths_only)
            else:
                point = self._changed(point, phase, lengths_only)
        return point

    def _changed(self, point: Point, phase: Phase, lengths_only: bool) -> Point:
        engine = self._engine(phase)
        lanes = dict(point.lanes)
        positions = {}
        for number, state in point.states().items():
            state = self.after_change(state, phase)
            if engine is not point.engine:
                lanes[number] = engine.lane(ShardInfo(number, self.run.lanes), lengths_only)
            earlier = point.positions[number].queues
            positions[number] = states.resume(
                lanes[number], state, phase.rates, earlier, point.step
            )
        return Point(point.step, phase, engine, lanes, positions, point.last_rows)

    def _skipped(self, point: Point, phase: Phase, steps: int, lengths_only: bool) -> Point:
        """Passes over some batches' data. The counts and the stages stay where they are."""
        before = point.states()
        ahead = self.opened(point.step, phase, before, lengths_only=True)
        for position in ahead.positions.values():
            position.members["stage_end"] = NEVER
        while ahead.step < point.step + steps and ahead.last_rows == ahead.step:
            count = min(self._replayed_steps(ahead), point.step + steps - ahead.step)
            _, ahead = self.moved(ahead, count)

        after = ahead.states()
        for number, state in after.items():
            state |= {key: before[number][key] for key in ("given", "filled", "room")}
            for name, task in state["tasks"].items():
                task["counts"] = before[number]["tasks"].get(name, {}).get("counts", {})
        return self.opened(point.step, phase, after, lengths_only)

    def _replayed_steps(self, point: Point) -> int:
        rows = len(point.lanes) * self.run.lane_rows(point.phase)
        return max(_REPLAYED_POSITIONS // max(rows * (point.engine.row_size or 1024), 1), 1)

    def remember(self, step: int, phase: Phase, lane_states: LaneStates) -> None:
        """Remembers a point. The snapshots thin out evenly as there get to be more."""
        snapshot = Snapshot(step, phase.index, phase.digest)
        self.snapshots[snapshot] = {**self.snapshots.get(snapshot, {}), **lane_states}
        if len(self.snapshots) > _SNAPSHOTS + 1:
            for other in sorted(self.snapshots.keys() - {snapshot})[1::2]:
                del self.snapshots[other]

    def take_snapshots(self, other: Timeline) -> None:
        """Keeps the points that another timeline has of the same run."""
        orders = self.run.orders
        is_same_order = all(orders.get(name, own) == own for name, own in other.run.orders.items())
        if (
            is_same_order
            and self.run.settings == other.run.settings
            and self.origin == other.origin
        ):
            for snapshot, lane_states in other.snapshots.items():
                if self.log.leads_to(*snapshot):
                    self.remember(snapshot.step, self.log.phases[snapshot.phase], lane_states)

    def is_due_for_snapshot(self, start: int, stop: int) -> bool:
        """Returns whether a run that goes from one step to another should remember the second."""
        every = _FIRST_SNAPSHOT_EVERY << (stop // _FIRST_SNAPSHOT_EVERY // _SNAPSHOTS).bit_length()
        return start // every < stop // every

    def _latest_before(self, step: int, lanes: Collection[int]) -> tuple[int, Phase, LaneStates]:
        usable = [
            snapshot
            for snapshot, lane_states in list(self.snapshots.items())
            if snapshot.step <= step
            and self.log.leads_to(*snapshot)
            and lane_states.keys() >= set(lanes)
        ]
        if usable:
            snapshot = max(usable)
            known = self.snapshots[snapshot]
            return (
                snapshot.step,
                self.log.phases[snapshot.phase],
                {lane: known[lane] for lane in lanes},
            )

        if step < self.first_step:
            raise TextmixError(
                f"An earlier textmix made the steps before {self.first_step}, and this one cannot "
                f"make step {step} again."
            )
        origin = dict.fromkeys(lanes, states.blank()) if self.origin is None else self.origin
        if lacking := [lane for lane in lanes if lane not in origin]:
            raise TextmixError(
                f"This needs the lanes {lacking[:8]} of a state from an earlier textmix. Restore "
                "it from the files or the states of all hosts."
            )
        return self.first_step, self.log.phases[0], {lane: origin[lane] for lane in lanes}

    def replay(
        self,
        start: int,
        stop: int,
        lanes: Collection[int],
    ) -> Iterator[tuple[Point, dict[int, Placed]]]:
        """Schedules from `start` or some step before it, up to `stop` or the end of the lanes.

        It yields each point on the way with the rows that follow it, and the last with none.
        """
        step, phase, lane_states = self._latest_before(start, lanes)
        point = self.opened(step, phase, lane_states, lengths_only=True)
        point = self.settled(point, lengths_only=True)
        while point.step < stop:
            steps = min(self._replayed_steps(point), self.steps_in_phase(point), stop - point.step)
            placed, after = self.moved(point, steps)
            yield point, placed

            is_over = after.last_rows < after.step and self.log.following(after.phase) is None
            if is_over and stop == NEVER:
                stop = after.step
            elif is_over:
                _, after = self.moved(after, stop - after.step)
            point = self.settled(after, lengths_only=True)
        yield point, {}

    def point_at(self, step: int, lanes: Collection[int]) -> Point:
        """Returns where some lanes are before a step, with readers that may not fetch ahead."""
        for point, _ in self.replay(step, step, lanes):  # noqa: B007
            pass
        return point

    def end(self, lanes: Collection[int]) -> int:
        """Returns the step at which the last of some lanes runs out."""
        return self.point_at(NEVER, lanes).last_rows if lanes else self.first_step
