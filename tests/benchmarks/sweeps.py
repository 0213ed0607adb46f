"""How a sweep's cost grows with the actions that it watches."""

import statistics
import time

import auditable_sdk as audit
from auditable_sdk.testing import throwaway_ledger
from report import heading, ratio

left = {}


def add_back(state, action):
    state["budget"]["left"] += 1
    return state


def refund(action):
    left[action.args["team"]] += 1


@audit.source("budget/{team}")
def get_budget(team):
    return {"left": left[team]}


@audit.gate(
    policy=lambda state, action: (state["budget"]["left"] >= 1, "budget"),
    reads={"budget": "budget/{team}"},
    writes=["budget/{team}", "payment/{n}"],
    key="pay/{n}",
    watch="7d",
    rewind=add_back,
    compensate=refund,
)
def pay(team, n):
    left[team] -= 1


def sweep_seconds(folder, actions, resources, cut=0):
    with throwaway_ledger(folder / f"{actions}-{resources}-{cut}", mode="sidecar"):
        left.update(dict.fromkeys(range(resources), actions // resources))
        for n in range(actions):
            pay(n % resources, n)
        left[0] -= cut
        times = []
        for _ in range(1 if cut else 5):
            start = time.perf_counter()
            results = audit.sweep(max_compensations=None)
            times.append(time.perf_counter() - start)
            assert len(results) == actions and sum(result.status == "compensated" for result in results) == cut
    seconds = statistics.median(times)
    print(f"{f'{actions:,} actions on {resources:,} resources, {cut} reversed':<52} {seconds:8.3f} s")
    return seconds


def main(folder, quick):
    heading("One sweep")
    scale = 10 if quick else 1
    small = sweep_seconds(folder, 1000 // scale, 100 // scale)
    ratio("ten times the actions and resources", sweep_seconds(folder, 10_000 // scale, 1000 // scale) / small, 12)
    for cut in 0, 10:
        sweep_seconds(folder, 1000 // scale, 1, cut)
