"""Renders the outcomes of the parts as one Markdown report."""

from collections import Counter

_LOG_LINES = 400


def verdict(outcomes):
    """Return a sentence that says whether all parts have passed, or which have not."""
    others = [f"{part.name} ({part.status})" for part in outcomes if part.status != "passed"]
    return f"Not passed: {', '.join(others)}." if others else f"All {len(outcomes)} parts passed."


def markdown(outcomes):
    """Return the report: the verdict, a table of the parts, and a section for each that has run."""
    rows = [[part.name, part.status, f"{part.seconds:.0f}", _counts(part)] for part in outcomes]
    blocks = ["# raytrainer on one GPU", verdict(outcomes)]
    blocks.append(_table(["part", "outcome", "seconds", "tests"], rows))
    for part in outcomes:
        if part.status != "not run":
            blocks += _section(part)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _counts(part):
    counts = Counter(test["status"] for test in part.tests.values())
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def _section(part):
    yield from (f"## {part.name}", part.problem, part.text)
    tests = {name.partition("::")[2]: test for name, test in part.tests.items()}
    if tests:
        rows = [[name, *_cells(test)] for name, test in tests.items()]
        yield _table(["test", "outcome", "seconds", "transport"], rows)
    if any("transport" in test for test in tests.values()):
        transports = ", ".join(part.nccl_transports) or "none, so real NCCL has connected no ranks"
        yield f"The channels in NCCL's own log: {transports}."
    for name, test in tests.items():
        if test["status"] == "failed":
            yield from (f"### {name}", _quoted(test["text"]), _quoted(test.get("output", "")))
    if part.status == "failed":
        yield from (f"### The output of {part.name}", _quoted(part.log))
        if warnings := [line for line in part.nccl_log.splitlines() if "NCCL WARN" in line]:
            yield from ("NCCL's warnings:", _quoted("\n".join(warnings)))


def _cells(test):
    status = test["text"] if test["status"] == "skipped" else test["status"]
    return status, f"{test['seconds']:.1f}" if "seconds" in test else "", test.get("transport", "")


def _table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _quoted(text):
    """Return `text` as a code block, without its middle if it is long."""
    lines = text.strip().splitlines()
    if len(lines) > 2 * _LOG_LINES:
        lines[_LOG_LINES:-_LOG_LINES] = [f"[{len(lines) - 2 * _LOG_LINES} lines are left out]"]
    return "\n".join(["````", *lines, "````"]) if lines else ""
