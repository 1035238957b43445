"""A run as JUnit XML. A known failure is skipped with its reason; it is never shown as a pass."""

import re
from itertools import groupby
from xml.etree import ElementTree

from custom_gate.results import CRASHED, UNCOUNTED, Run

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def render(run: Run) -> str:
    root = ElementTree.Element("testsuites", name=f"custom-gate {run.target.device}")
    for name, results in groupby(run.results, lambda result: result.suite):
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        for result in results:
            title = f"{result.op}[{result.dtype}]"
            case = ElementTree.SubElement(
                suite, "testcase", classname=name, name=title, time=str(result.seconds)
            )
            if result.problem:
                tag = "error" if result.verdict == CRASHED else "failure"
                ElementTree.SubElement(
                    case, tag, message=result.problem
                ).text = f"{result.detail}\n{result.command}"
            elif result.known_reason or result.verdict in UNCOUNTED:
                message = f"{result.verdict}: {result.known_reason or result.detail}"
                ElementTree.SubElement(case, "skipped", message=message)
    if run.problems:
        suite = ElementTree.SubElement(root, "testsuite", name="gate")
        for problem in run.problems:
            case = ElementTree.SubElement(suite, "testcase", classname="gate", name=problem)
            ElementTree.SubElement(case, "failure", message=problem)
    for element in (root, *root):
        for count, tag in (
            ("tests", "testcase"),
            ("failures", "failure"),
            ("errors", "error"),
            ("skipped", "skipped"),
        ):
            element.set(count, str(len(element.findall(f".//{tag}"))))
    text = ElementTree.tostring(root, encoding="unicode")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _NOT_XML.sub("\ufffd", text) + "\n"
