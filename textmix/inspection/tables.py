"""The report's tables and sentences, which the terminal and the page share."""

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


def settings(report: Report) -> str:
    lengths = ", ".join(f"{key}={size}" for key, size in report["sequence_length"].items())
    parts = [f"split {report['split']}", lengths, f"converter {report['feature_converter']}"]
    if (report["packing"], report["overflow"]) != ("best_fit", "truncate"):
        parts += [f"packing {report['packing']}, overflow {report['overflow']}"]
    parts += [f"{report['batch_size']:,} rows a batch"]
    parts += [f"{report['steps']:,} steps"] if report["steps"] else []
    return printable("; ".join(parts + ["from the cache"] * report["use_cached"]))


def remarks(report: Report) -> list[str]:
    size, starts, found = report["sample_size"], report["stages"], []
    if report["steps_per_epoch"] is not None:
        steps = number(report["steps_per_epoch"], True)
        found.append(f"One epoch, with every example once, takes {steps} steps.")
    if len(starts) > 1:
        points = ", ".join(f"{start:,}" for start in starts[1:])
        span = "the whole run" if report["steps"] else "the first stage"
        found.append(f"The rates change at {points} {report['rate_unit']}. Shares are of {span}.")
    if report["sampled"]:
        found.append(f"~ marks an estimate, from a sample of {size:,} examples.")
    else:
        found.append(f"All {size:,} examples were read. ~ marks an estimate.")
    return found + [printable(note, 2000) for note in report["notes"]]


def tasks_table(report: Report) -> Table:
    header = ["Task", "Examples", "Example share", "Token share", "Tokens cut", "Unknown"]
    header += ["Steps an epoch", *["Epochs"] * bool(report["steps"])]
    staged = len(report["stages"]) > 1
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
        row += [number(task["epochs"], True)] * bool(report["steps"])
        by_length = report["sampled"] and report["rate_unit"] == "tokens"
        row += [", then ".join(percent(each, by_length) for each in task["stage_shares"])] * staged
        table.append(row)
    return table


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
            *(percent(share, True) for share in shares),
            number(each["examples_per_row"], True),
        ]
        table.append([each["strategy"] + mark * (each["strategy"] == report["packing"]), *cells])
    return table


def _aligned(table: Table) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    rows = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in table)
    return "\n".join(map("  ".join, rows))


def as_text(report: Report) -> str:
    """Returns the report for a terminal."""
    tables = [tasks_table(report), features_table(report["features"], report["sampled"])]
    parts = [f"{report['name']}: {settings(report)}"]
    parts += [_aligned(table) for table in (*tables, padding_table(report)) if len(table) > 1]
    parts += ["\n".join(remarks(report))]
    for each in report["warnings"]:
        text = f"Warning: {each['title']}: {each['message']} {each['remedy']}"
        parts.append(textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False))
    return "\n\n".join(parts)
