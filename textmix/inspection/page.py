"""The report as one page of HTML, with no script and nothing to fetch."""

import jinja2

from textmix.inspection import charts, tables
from textmix.inspection.text import printable


def as_html(report: tables.Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("textmix.inspection", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    template = environment.get_template("page.html.jinja")
    return template.render(report=report, tables=tables, charts=charts)
