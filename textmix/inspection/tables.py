"""The report's tables and sentences, which the terminal and the page share."""

import itertools
import textwrap
from collections.abc import Mapping
from typing import Any

from textmix.inspection.text import printable

Report = Mapping[str, Any]
Table = list[list[str]]  # The first row is the header.


def percent(share: float | None, rough: bool = False) -> str:
    if share is None:
        return "-"
    return "<0.1%" if 0 < share < 0.0005 and not rough else f"{'~' * rough}{share:.1%}"


def number(value: float | None, rough: bool = False) -> str:
    if value is None:
        return "-"
    small = value < 100 and not isinstance(value, int)
    return "~" * rough + (f"{value:.{3 if value >= 1 else 2}g}" if small else f"{value:,.0f}")


def _tokens(count: int, rough: bool) -> str:
    """An estimate keeps three digits."""
    return number(round(count, 3 - len(str(count))) if rough else count, rough)


def is_exact(report: Report) -> bool:
    return bool(report["run"] and report["run"]["exact"])


def settings(report: Report) -> str:
    lengths = ", ".join(f"{key}={size}" for key, size in report["sequence_length"].items())
    parts = [f"split {report['split']}", lengths, f"converter {report['feature_converter']}"]
    if (report["packing"], report["overflow"]) != ("best_fit", "truncate"):
        parts += [f"packing {report['packing']}, overflow {report['overflow']}"]
    parts += [f"{report['batch_size']:,} rows a batch"]
    parts += [f"{report['steps']:,} steps"] if report["steps"] else []
    return printable("; ".join(parts + ["from the cache"] * report["use_cached"]))


def remarks(report: Report) -> list[str]:
    size = report["sample_size"]
    starts = report["stages"]
    sentences = []
    if report["steps_per_epoch"] is not None:
        steps = number(report["steps_per_epoch"], True)
        sentences.append(f"One epoch, with every example once, takes {steps} steps.")
    if len(starts) > 1:
        points = ", ".join(f"{start:,}" for start in starts[1:])
        span = "the whole run" if report["steps"] else "the first stage"
        sentences.append(
            f"The rates change at {points} {report['stage_unit']}. Shares are of {span}."
        )
    if report["run"] and report["run"]["steps"] < report["steps"]:
        steps = number(report["run"]["steps"], not is_exact(report))
        sentences.append(f"The data is spent after {steps} steps, and the run ends there.")
    if is_exact(report):
        sentences.append("The whole run was scheduled, so its tokens and epochs are exact.")
    if report["sampled"]:
        sentences.append(f"~ marks an estimate, from a sample of {size:,} examples.")
    else:
        sentences.append(f"All {size:,} examples were read. ~ marks an estimate.")
    return sentences + [printable(note, 2000) for note in report["notes"]]


def tasks_table(report: Report) -> Table:
    header = ["Task", "Examples", "Example share", "Token share", "Tokens cut", "Unknown"]
    header += ["Steps an epoch"]
    if report["run"]:
        header += ["Tokens", "Epochs"]
    staged = len(report["stages"]) > 1 and not report["run"]  # A run has a table of its stages.
    is_estimate = not is_exact(report)
    table = [header + ["Example share by stage"] * staged]
    for task in report["tasks"]:
        rough = task["sampled"]
        row = [
            task["name"],
            number(task["examples"], rough),
            percent(task["example_share"], report["example_share_sampled"]),
            percent(task["token_share"], report["token_share_sampled"]),
            percent(task["tokens_cut"], rough),
            percent(task["unknown"], rough),
            number(task["steps_per_epoch"], True),
        ]
        if report["run"]:
            row += [_tokens(task["tokens"], is_estimate), number(task["epochs"], is_estimate)]
        by_length = report["sampled"] and report["rate_unit"] == "tokens"
        row += [", then ".join(percent(each, by_length) for each in task["stage_shares"])] * staged
        table.append(row)
    return table


def stages_table(report: Report) -> Table:
    """Has a row for each task of each stage that the run reaches, if there are several stages."""
    table = [["Stage", "Steps", "Task", "Tokens", "Token share", "Epochs"]]
    if not report["run"] or len(report["stages"]) == 1:
        return table

    rough = not is_exact(report)
    ends = report["run"]["stage_ends"]
    for stage, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        total = sum(task["stage_tokens"][stage] for task in report["tasks"])
        heading = [str(stage + 1), f"{start:,} to {number(end, rough)}"]
        for task in report["tasks"]:
            if tokens := task["stage_tokens"][stage]:
                epochs = number(task["stage_epochs"][stage], rough)
                share = percent(tokens / total, rough)
                table.append([*heading, task["name"], _tokens(tokens, rough), share, epochs])
                heading = ["", ""]
    return table


def context_sentence(report: Report) -> str:
    context = report["context"]
    rough = not is_exact(report)
    return (
        f"Context: on average a token of {printable(context['feature'])} has "
        f"{number(context['mean'], rough)} earlier tokens in its segment, and "
        f"{percent(context['half_a_row'], rough)} have {context['limit'] // 2:,} or more."
    )


def shuffle_sentence(report: Report) -> str:
    shuffle = report["shuffle"]
    rows = "the first batch draws"
    if shuffle["rows"] < report["batch_size"]:
        rows = f"{shuffle['rows']:,} rows of the first batch draw"
    files = "shards" if report["use_cached"] else "files"
    return (
        f"Shuffle: {rows} from {shuffle['files']:,} of {shuffle['all_files']:,} {files}. In a true "
        f"shuffle, as many examples come from about {shuffle['true_shuffle']:,.0f}."
    )


def features_table(features: Report, rough: bool) -> Table:
    table = [["Feature", "Length", "Median", "95%", "Longest", "Too long", "Tokens cut", "Unknown"]]
    for key, each in features.items():
        sizes = [number(each[name], rough) for name in ("median", "p95", "longest")]
        shares = [percent(each[name], rough) for name in ("too_long", "tokens_cut", "unknown")]
        table.append([printable(key), number(each["limit"]), *sizes, *shares])
    return table


def padding_table(report: Report) -> Table:
    sides = list(report["padding"][0]["by_feature"]) if report["padding"] else []
    mark = " (default)" if report["packing"] == "best_fit" else " (chosen)"
    sides = sides if len(sides) > 1 else []
    table = [["Packing", "Padding", *(f"of {printable(key)}" for key in sides), "Examples a row"]]
    for each in report["padding"]:
        shares = [each["padding"], *(each["by_feature"][key] for key in sides)]
        cells = [
            *(percent(share, not each["exact"]) for share in shares),
            number(each["examples_per_row"], not each["exact"]),
        ]
        table.append([each["strategy"] + mark * (each["strategy"] == report["packing"]), *cells])
    return table


def _aligned(table: Table) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    rows = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in table)
    return "\n".join(map("  ".join, rows))


def as_text(report: Report) -> str:
    """Returns the report for a terminal."""
    tables = [
        tasks_table(report),
        stages_table(report),
        features_table(report["features"], report["sampled"]),
        padding_table(report),
    ]
    parts = [f"{report['name']}: {settings(report)}"]
    parts += [_aligned(table) for table in tables if len(table) > 1]
    if report["context"]:
        parts.append(context_sentence(report))
    if report["shuffle"]:
        parts.append(shuffle_sentence(report))
    parts += ["\n".join(remarks(report))]
    for each in report["warnings"]:
        text = f"Warning: {each['title']}: {each['message']} {each['remedy']}"
        parts.append(textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False))
    return "\n\n".join(parts)
