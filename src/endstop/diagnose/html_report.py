"""One HTML file, with no scripts, that sets the reports of several runs side by side."""

from importlib.resources import files
from itertools import product

from jinja2 import Environment

from endstop.diagnose.report import COLUMNS, Report, tally


def html_report(reports: list[Report]) -> str:
    columns = []
    for report, (column, title) in product(reports, COLUMNS.items()):
        if summary := tally(report, column):
            cells = {case["name"]: case.get(column) for case in report["cases"]}
            columns.append({"report": report, "title": title, "tally": summary, "cells": cells})
    groups: dict[str, dict[str, None]] = {}
    for case in (case for report in reports for case in report["cases"]):
        groups.setdefault(str(case.get("group")), {})[case["name"]] = None
    source = files("endstop.diagnose").joinpath("report.html").read_text(encoding="utf-8")
    return Environment(autoescape=True).from_string(source).render(columns=columns, groups=groups)
