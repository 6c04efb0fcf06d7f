"""Test results as JUnit XML: a suite for each model_test, and a case for each of its targets."""

from __future__ import annotations

from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from buildtc.cli.outcome import Outcome
from buildtc.cli.text import printable
from buildtc.errors import describe
from buildtc.stages import TEST_FAILED, TEST_SKIPPED

_TAGS = {TEST_FAILED: "failure", TEST_SKIPPED: "skipped", "error": "error"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_xml(outcome: Outcome) -> bytes:
    """A build that failed is a case too, so that no earlier report stays to say that all is well."""
    failed_build: dict[str, Any] = {"label": "buildtc", "target": "build", "status": "error", "seconds": 0}
    root, suites = Element("testsuites"), {}
    for test in [*(outcome.tests or ()), *({**failed_build, "message": describe(e)} for e in outcome.errors)]:
        label, message = _legal(test["label"]), _legal(test["message"])
        if label not in suites:
            suites[label] = SubElement(root, "testsuite", name=label)
        name, seconds = _legal(test["target"]), str(test["seconds"])
        case = SubElement(suites[label], "testcase", classname=label, name=name, time=seconds)
        if test["status"] in _TAGS:
            SubElement(case, _TAGS[test["status"]], message=message).text = message
    for element in (root, *root):
        for attribute, tag in {"tests": "testcase", **_COUNTS}.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True))


def _legal(text: str) -> str:
    """XML cannot hold most control characters, even escaped."""
    return printable(text, also="\n\t")
