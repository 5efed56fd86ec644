"""`textmix trace`."""

import contextlib
from collections.abc import Mapping
from typing import Any

from absl import flags, logging

import textmix
from textmix.core.errors import TextmixError
from textmix.inspection.text import printable
from textmix.loader import saves, states
from textmix.loader.loader import Loader
from textmix.loader.tracing import Segment
from textmix.schedule.options import Packing

_SETTINGS = ("split", "shuffle", "seed", "num_epochs", "lanes", "use_cached")


def _converter(described: Mapping[str, Any] | None) -> Any:
    if described is None:
        return None
    options = dict(described)
    name = options.pop("class")
    if "digest" in options:
        raise TextmixError(
            f"The state does not say how to make its converter, {name}. Make the Loader in Python, "
            "restore it, and call its explain or find."
        )
    if options["pack"]:
        options["pack"] = Packing(**options["pack"])
    return getattr(textmix, name)(**options)


def _loader(state: Mapping[str, Any]) -> Loader:
    """Returns a loader of all the lanes of the run that saved a state."""
    if state["format_version"] < states.FIRST_LOGGED_FORMAT:
        raise TextmixError(
            "An earlier textmix saved this run, and this one cannot make its batches again."
        )
    declared = state["declared"]
    return Loader(
        declared["name"],
        sequence_length=declared["sequence_length"],
        batch_size=declared["batch_size"],
        feature_converter=_converter(state["settings"]["feature_converter"]),
        **{name: state["settings"][name] for name in _SETTINGS},
    )


def _line(segment: Segment) -> str:
    place = f"{segment.path}:{segment.line}" if segment.path else f"example {segment.line or '?'}"
    span = f"{segment.feature}[{segment.start}:{segment.stop}]"
    return printable(f"row {segment.row}  {span}  {segment.task}  epoch {segment.epoch}  {place}")


def _print_batch(loader: Loader, folder: str, step: int) -> None:
    """The last save knows every change of the run. An earlier one may be nearer to the step."""
    earlier = [saved for saved in saves.Folder(folder).whole_steps() if saved <= step]
    if earlier:
        with contextlib.suppress(TextmixError):  # It may be of another mixture or batch size.
            loader.restore(folder, step=earlier[-1])

    loader.restore(folder)
    if step >= loader.step:
        message = "The last save is of step %d, so any change after that would be missed."
        logging.warning(message, loader.step)
    print(*map(_line, loader.explain(step)), sep="\n")


def _print_documents(loader: Loader, folder: str, ids: list[str]) -> None:
    loader.restore(folder)
    segments: dict[str | None, list[Segment]] = {document: [] for document in ids}
    for segment in loader.find(ids):
        segments.setdefault(segment.id, []).append(segment)

    for document, places in segments.items():
        steps = len({segment.step for segment in places})
        name = printable(str(document))
        print(f"{name}: in {steps:,} of the {loader.step:,} steps before the last save")
        for segment in places:
            print(f"  step {segment.step}  {_line(segment)}")


def run(values: flags.FlagValues) -> None:
    if (values.step is None) == (not values.id):
        raise TextmixError("Give either --step, to see a batch, or --id, to find a document.")

    folder = values.state_dir
    with _loader(saves.Folder(folder).read(None, lambda lanes: [0])[0]) as loader:
        if values.id:
            _print_documents(loader, folder, values.id)
        else:
            _print_batch(loader, folder, values.step)
