"""A plugin of pytest that writes down each test's start and end, a line of JSON for each.

From these, run.py sees a test hang or crash, and has a new pytest go on behind it.
"""

import faulthandler
import json
import os
import signal
import sys
from pathlib import Path

import pytest

FILE = Path(os.environ["GPU_PROGRESS"])


def note(event, test, text=""):
    with FILE.open("a") as file:
        print(json.dumps([event, test, text]), file=file)


def pytest_configure():
    # While a test runs, descriptor 2 is captured.
    faulthandler.register(signal.SIGINT, os.dup(sys.__stderr__.fileno()), chain=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    earlier = [json.loads(line) for line in FILE.read_text().splitlines()]
    started = {test for event, test, _ in earlier if event == "started"}
    hung = {test.partition("[")[0] for event, test, _ in earlier if event == "hung"}
    items[:] = [item for item in items if item.nodeid not in started]
    # The other cases of a test that hung may well hang too.
    items.sort(key=lambda item: item.nodeid.partition("[")[0] in hung)
    for item in items:
        note("planned", item.nodeid)


def pytest_runtest_logstart(nodeid):
    note("started", nodeid)


def pytest_runtest_logfinish(nodeid):
    note("ended", nodeid)


def pytest_runtest_logreport(report):
    if report.failed:
        # At once, since this process may not live to make its report.
        print(f"\n--- {report.nodeid}\n{report.longreprtext}\n{report.capstderr}", flush=True)
        crash = getattr(report.longrepr, "reprcrash", None)
        note("failed", report.nodeid, crash.message if crash else report.longreprtext)
    elif report.skipped:
        reason = getattr(report, "wasxfail", None)
        note("skipped", report.nodeid, report.longrepr[2] if reason is None else reason)
    elif report.when == "call":
        note("passed", report.nodeid)


def pytest_collectreport(report):
    if not report.passed:
        pytest_runtest_logreport(report)
