"""Runs the `endstop` command in this process, which saves importing torch for each call."""

import json
import sys
import warnings
from dataclasses import dataclass

import pytest

from endstop.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def endstop(capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["endstop", *map(str, arguments)])
        capsys.readouterr()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code, *capsys.readouterr())

    return run
