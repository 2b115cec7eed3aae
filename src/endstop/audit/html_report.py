"""An audit as one HTML file, with no scripts."""

from importlib.resources import files
from typing import TYPE_CHECKING

from jinja2 import Environment

from endstop.audit import charts
from endstop.audit.wording import name_rows

if TYPE_CHECKING:
    from endstop.audit.report import AuditReport


def html_report(report: "AuditReport") -> str:
    source = files("endstop.audit").joinpath("report.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(
        report=report, charts=charts.charts_of(report), area=charts, name_rows=name_rows
    )
