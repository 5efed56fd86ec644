"""Names the queues of a task that a tree reaches twice, so that each keeps its place after an edit.

A state knows a queue by its name. At first the names follow from the order of the tree:

    the place       its queue       after `anneal` is removed
    /anneal/web     web
    /main/web       web (2)         web (2), and not web
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Outline(NamedTuple):
    """A tree, as a log describes it. `queues` has the names that earlier edits have fixed."""

    name: str
    mixtures: Mapping[str, Any]
    queues: Mapping[str, str]


def place_below(parent: str, member: str) -> str:
    return f"{parent}/{member}"


def default_name(task: str, earlier_queues: int) -> str:
    return f"{task} ({earlier_queues + 1})" if earlier_queues else task


def _leaves(name: str, place: str, mixtures: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each task in the order of the tree, with its place."""
    if name not in mixtures:
        yield name, place
        return
    members = {member for _, rates in mixtures[name]["stages"] for member in rates}
    for member in sorted(members):
        yield from _leaves(member, place_below(place, member), mixtures)


def _places_by_task(tree: Outline) -> dict[str, list[str]]:
    """Returns the places of each task's queues. One with a cap has a single queue."""
    caps = tree.mixtures.get(tree.name, {}).get("max_epochs", {})
    by_task: dict[str, list[str]] = {}
    for task, place in _leaves(tree.name, "", tree.mixtures):
        if task not in by_task or task not in caps:
            by_task.setdefault(task, []).append(place)
    return by_task


def after_edit(old: Outline, new: Outline) -> dict[str, str]:
    """Returns the `queues` of an edited tree. A new place takes over a queue that has lost its."""
    old_places = _places_by_task(old)
    fixed = {}
    for task, places in _places_by_task(new).items():
        before = {
            place: old.queues.get(place, default_name(task, number))
            for number, place in enumerate(old_places.get(task, ()))
        }
        spare = [name for place, name in before.items() if place not in places]
        defaults = [default_name(task, number) for number in range(len(places))]
        spare += [name for name in defaults if name not in before.values()]

        for place, default in zip(places, defaults, strict=True):
            name = before[place] if place in before else spare.pop(0)
            if name != default:
                fixed[place] = name
    return fixed
