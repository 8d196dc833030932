import sys
import textwrap
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

from mpicoll.launching.launcher import find_launcher


class Case(NamedTuple):
    outcome: str
    text: str


class Run(NamedTuple):
    returncode: int
    output: str
    cases: dict  # by name, from the JUnit file

    @property
    def outcomes(self):
        return {name: case.outcome for name, case in self.cases.items()}


def read_case(element):
    verdicts = [child for child in element if child.tag in ("failure", "error", "skipped")]
    outcome = "+".join("xfail" if child.get("type") == "pytest.xfail" else child.tag for child in verdicts)
    return Case(outcome or "passed", "".join(element.itertext()))


@pytest.fixture
def suite(command, tmp_path):
    """Run a user's test file with plain `pytest`, or with `launched=N` as `mpirun -n N pytest --with-mpi`."""

    def run(source, *arguments, launched=None, with_mpi=True, **options):
        (tmp_path / "pytest.ini").write_text("[pytest]\nranks_grace = 1\njunit_logging = all\n")
        (tmp_path / "test_user.py").write_text("import os, time, pytest\n" + textwrap.dedent(source))
        words = [sys.executable, "-m", "pytest", "--color=no", "--junitxml=report.xml", *arguments]
        if launched:
            words = find_launcher().command(launched, words + ["--with-mpi"] * with_mpi)
        done = command(*words, timeout=90, **options)
        assert done.survivors == []
        report = tmp_path / "report.xml"
        elements = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        cases = {element.get("name"): read_case(element) for element in elements}
        assert len(cases) == len(elements)
        return Run(done.returncode, done.stdout + done.stderr, cases)

    return run
