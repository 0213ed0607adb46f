"""What an audit report costs: on a long run, and on a short run as the ledger around it grows."""

import time

import evidence

import auditable_sdk as audit
from auditable_ledger.directory import Directory
from auditable_sdk.report.audit import build
from auditable_sdk.report.audit.markdown import markdown
from auditable_sdk.report.audit.page import page
from auditable_sdk.report.audit.picture import fold
from auditable_sdk.testing import throwaway_ledger
from report import heading, ratio


def seconds(work):
    """CPU, best of three."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def record(steps):
    """Reads and decisions, with a payment at every fiftieth step."""
    left = {"ops": 10**9}

    @audit.source("budget/{team}")
    def get_budget(team):
        return {"left": left[team]}

    @audit.gate(reads={"budget": "budget/{team}"}, writes=["budget/{team}"], policy=lambda state, action: (True, "ok"))
    def pay(team, amount):
        left[team] -= amount

    with audit.run("long"):
        for number in range(steps):
            if number % 50 == 49:
                pay("ops", number)
            elif number % 2:
                with audit.step("decide", kind="decision", model="scripted", basis="due"):
                    pass
            else:
                get_budget("ops")


def main(folder, quick):
    steps = 1000 if quick else 5000
    heading(f"The report of a run of {steps:,} steps")
    with throwaway_ledger(folder / "long"):
        record(steps)
        report = build("long")
        cost, boxes = seconds(lambda: page(build("long"))), len(fold(report.graph)[0])
        print(f"  {cost:.2f} s of CPU, with {report.integrity.records:,} records verified")
        print(f"  {boxes} boxes; Markdown {len(markdown(report)):,} characters; HTML {len(page(report)):,}")

    heading(f"The report of a run of {evidence.RUN_RECORDS} steps, with its own records verified")
    costs = []
    for size in 10_000, 100_000 if quick else 1_000_000:
        evidence.build(Directory(folder / str(size)), size)
        with throwaway_ledger(folder / str(size)):
            costs.append(seconds(lambda: page(build("sample", verify="run"))))
        print(f"  {size:>9,} records: {costs[-1] * 1000:.0f} ms of CPU")
    ratio("the larger ledger over the smaller", costs[1] / costs[0], None)
