"""A check's report: plain data that is printed, stored as JSON, and read back as a baseline."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from endstop.config.documents import read_document
from endstop.contract.errors import InputError
from endstop.diagnose.suite import Finding

FORMAT_VERSION = 1
COLUMNS = {"engine": "As it is", "endstop": "Through Endstop"}
STATUSES = ("same", "differs", "refused", "approximate", "left out")
_DIFFERENCES = ("differs", "refused", "approximate")
_HARM = {
    "stop strings": "Rollouts end at another token, so rewards and parsers see other text.",
    "stop ids": "Turns run past their end, or end early with the wrong reason.",
    "min_tokens": "Samples come out shorter than required, or hold tokens that should be banned.",
    "streaming": "A streamed client sees other text than one that waits.",
    "split UTF-8": "Text outside ASCII is lost, broken or misses its stop.",
    "grammar endings": "Constrained answers run to the token limit, or break their grammar.",
    "greedy": "Evals that should repeat are sampled.",
    "top_k spellings": "A config that works on another engine fails or filters here.",
    "bans and penalties": "Samples come from another distribution than the config says.",
    "derender": "The scale-out path gives other text than the one call.",
    "hidden defaults": "Requests are filtered by values that nobody set.",
    "filters": "Samples come from another distribution than the config says.",
    "filter order": "Samples come from another distribution than the trainer assumes.",
    "logprobs": "Importance ratios and KL terms are computed from the wrong numbers.",
    "seeds": "Runs do not repeat, or samples that should differ are copies.",
}
_REFUSAL_HARM = "The request fails, so the run stops or loses the sample."

Report = dict[str, Any]


def make_report(
    model: str, backend: str, url: str | None, columns: dict[str, list[Finding]]
) -> Report:
    cases: dict[str, dict[str, Any]] = {}
    for column, findings in columns.items():
        for finding in findings:
            cell = asdict(finding)
            case = cases.setdefault(finding.name, {key: cell[key] for key in ("group", "name")})
            if finding.status in _DIFFERENCES:
                is_refused = finding.status == "refused"
                cell["harm"] = _REFUSAL_HARM if is_refused else _HARM[finding.group]
            case[column] = {k: v for k, v in cell.items() if v and k not in ("group", "name")}
    about = {"format_version": FORMAT_VERSION, "model": model, "backend": backend, "url": url}
    return about | {"cases": list(cases.values())}


def read_report(path: Path) -> Report:
    report = read_document(path)
    cases = report.get("cases")
    if report.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {report['format_version']!r}, not {FORMAT_VERSION}."
        )
    if not isinstance(cases, list) or not all(map(_is_case, cases)):
        raise InputError(f"{path} is not a report from endstop check --json.")
    return report


def differences(report: Report) -> set[tuple[str, str, str]]:
    """Each as its case's name, its column and its status."""
    return {
        (case["name"], column, case[column]["status"])
        for case in report["cases"]
        for column in COLUMNS
        if column in case and case[column]["status"] in _DIFFERENCES
    }


def tally(report: Report, column: str) -> str:
    statuses = [case[column]["status"] for case in report["cases"] if column in case]
    return ", ".join(f"{statuses.count(each)} {each}" for each in STATUSES if each in statuses)


def _is_case(case: Any) -> bool:
    if not (isinstance(case, dict) and isinstance(case.get("name"), str)):
        return False
    cells = [case[column] for column in COLUMNS if column in case]
    return all(isinstance(cell, dict) and cell.get("status") in STATUSES for cell in cells)
