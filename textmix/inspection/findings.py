"""Says in plain words what in a report deserves a second look."""

from collections.abc import Iterator, Mapping
from typing import Any

from textmix.inspection.tables import number, percent
from textmix.inspection.text import printable
from textmix.order import dealing
from textmix.preprocessors import eos

MANY_EPOCHS = 4
HEAVY_CUT = 0.1
MANY_UNKNOWN = 0.01
MOST_DROPPED = 0.5
MET_SHARE = 0.9
_NAMED = 5

# For each kind: what is wrong, and the remedy.
_KINDS = {
    "empty": (
        "No example comes out",
        "Check the files, the filters and a subset's `where`. "
        "An endless run stops with an error at an empty task.",
    ),
    "repeated": (
        "Repeated many times",
        "A model may learn such data by heart. Lower the rate, or give the mixture max_epochs.",
    ),
    "share_missed": (
        "A cap leaves a task less than its share",
        "The other tasks fill in for it. Raise max_epochs, lower the rate, or add data.",
    ),
    "trimmed": (
        "Heavy trimming",
        'Raise --sequence_length. For plain documents, Packing(overflow="split") keeps every '
        "token. It would part an answer from its prompt.",
    ),
    "without_loss": (
        "Examples with no loss",
        "They teach nothing. A prompt may be longer than the row: raise --sequence_length, or "
        "filter such examples out.",
    ),
    "overlong": (
        "Examples are longer than a row",
        "--overflow=drop loses them, and --overflow=error stops the run. Raise --sequence_length.",
    ),
    "eos_missing": (
        "No EOS, though add_eos=True",
        f"A model may not learn to stop. {eos.REMEDY}",
    ),
    "eos_cut": (
        "Trimming cuts EOS off",
        "Use textmix.preprocessors.append_eos_after_trim, if long examples should end in EOS too.",
    ),
    "unknown": (
        "Many unknown tokens",
        "The vocabulary cannot spell this text. Use one that covers it, or one with byte fallback.",
    ),
    "dropped": ("Filters drop most examples", "Check that the filters do what you mean."),
    "malformed": ("Bad records are skipped", 'Read with on_error="raise" to see the first.'),
    "few_files": ("Too few files for the lanes", dealing.REMEDY),
    "uneven_files": ("Files too uneven for the lanes", dealing.REMEDY),
    "large_files": ("Very large compressed files", dealing.REMEDY),
    "loop": (
        "Steps that run per example",
        "To make one fast, keep to element-wise string and number ops on scalars, write it for "
        "whole batches with map_over_dataset(batched=True), or cache the task after it.",
    ),
    "dataset": (
        "Steps that take a real tf.data.Dataset, and so run per example",
        "To make one fast, write it with map_over_dataset or filter, or cache the task after it.",
    ),
    "source": (
        "Sources that are read per example",
        "To make one fast, use one of textmix's file sources, or cache the task.",
    ),
}


def _faults(
    task: Mapping[str, Any], planned: bool, is_exact: bool, unit: str
) -> Iterator[tuple[str, float, str]]:
    """Yields the kind, the size and the details of each fault of a task."""
    rough = task["sampled"]
    if not task["sample_size"]:
        yield "empty", 1, "of the sample" if rough else ""
    elif task["dropped"] > MOST_DROPPED:
        yield "dropped", task["dropped"], percent(task["dropped"], rough)
    if task["malformed"]:
        yield "malformed", task["malformed"], f"{task['malformed']:,}" + " in the sample" * rough
    if (epochs := task["epochs" if planned else "epochs_per_pass"] or 0) > MANY_EPOCHS + 1e-9:
        when = "" if planned else " in each epoch of the mixture"
        yield "repeated", epochs, f"{number(epochs, not is_exact)} epochs{when}"
    share = task["token_share" if unit == "tokens" else "example_share"]
    if (stated := task["share_without_caps"]) and share < MET_SHARE * stated:
        shares = f"{percent(share, not is_exact)} of the {unit}, not {percent(stated, False)}"
        yield "share_missed", 1 - share / stated, shares
    for kind in ("without_loss", "overlong"):
        if task[kind]:
            yield kind, task[kind], f"{percent(task[kind], rough)} of the examples"
    cuts = {key: each["tokens_cut"] for key, each in task["features"].items()}
    for key, cut in cuts.items():
        if cut > HEAVY_CUT:
            yield "trimmed", cut, f"{percent(cut, rough)} of {key}"
    if task["tokens_cut"] > HEAVY_CUT >= max(cuts.values(), default=0):
        yield "trimmed", task["tokens_cut"], f"{percent(task['tokens_cut'], rough)} of its tokens"
    for key, each in task["features"].items():
        if each["eos"]:
            yield f"eos_{each['eos']}", 1, key
        if (unknown := each["unknown"] or 0) > MANY_UNKNOWN:
            yield "unknown", unknown, f"{percent(unknown, rough)} of {key}"
    for kind, details in task["lanes"].items():
        yield kind, task["example_share"], details
    for step in task["steps"]:
        if kind := step["per_example"]:
            yield kind, task["example_share"], "" if kind == "source" else step["step"]


def warnings(
    tasks: list[dict[str, Any]], planned: bool, is_exact: bool, unit: str
) -> list[dict[str, Any]]:
    """Returns one warning of each kind, which names the worst cases and lists every task."""
    faults = [
        (task["name"], *fault) for task in tasks for fault in _faults(task, planned, is_exact, unit)
    ]
    notices = []
    for kind, (title, remedy) in _KINDS.items():
        cases: dict[str, list[str]] = {}
        for name, _, _, details in sorted((f for f in faults if f[1] == kind), key=lambda f: -f[2]):
            cases.setdefault(name, []).extend(filter(None, [printable(details)]))
        if cases:
            named = [f"{name} ({', '.join(d)})" if d else name for name, d in cases.items()]
            more = f", and {len(named) - _NAMED} more" if len(named) > _NAMED else ""
            message = f"{', '.join(named[:_NAMED])}{more}."
            notices.append(
                {
                    "kind": kind,
                    "title": title,
                    "message": message,
                    "remedy": remedy,
                    "tasks": list(cases),
                }
            )
    return notices
