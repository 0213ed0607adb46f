"""How analyze_run scales: against `auditable` 0.3.0 at 1,000 steps, and in memory used at 100,000."""

import gc
import importlib.util
import json
import os
import random
import resource
import subprocess
import sys
import time
import timeit
from pathlib import Path

import auditable_sdk as audit
from auditable_sdk.analysis import Dependency, Step, Trace, analyze_file, analyze_run
from report import heading, ratio, stop_ledger

SHAPES = {
    "random": lambda idx, count, rng: rng.sample(range(idx), min(idx, 2)),
    "chain": lambda idx, count, rng: range(max(idx - 2, 0), idx),
    "hourglass": lambda idx, count, rng: range(idx) if idx == count // 2 else [count // 2] * (idx > count // 2),
    "loops": lambda idx, count, rng: rng.sample(range(count), 2),
}


def links(shape, count):
    rng = random.Random(0)
    return [list(SHAPES[shape](idx, count, rng)) for idx in range(count)]


def trace_of(links):
    return Trace([Step("tool_call", "step", depends_on=[Dependency(on, "observed") for on in row]) for row in links])


def nested(count):
    trace = trace_of(links("random", count))
    for idx, step in enumerate(trace.steps):
        step.kind, step.parent = "chain", idx - 2 if idx > 1 else None
    return trace


def record(run_id, links):
    @audit.tool(reads=["item/{one}", "item/{other}"], writes=["item/{idx}"])
    def step(idx, one, other):
        return idx

    with audit.run(run_id):
        for idx, row in enumerate(links):
            step(f"{run_id}{idx}", *(f"{run_id}{on}" for on in [*row, -1, -1][:2]))
    audit.flush()


def write_messages(path, links):
    messages = []
    for idx, row in enumerate(links):
        arguments = {"item_id": f"item{idx}", "near": [f"item{on}" for on in row]}
        function = {"name": "update_item" if idx % 2 else "get_item", "arguments": json.dumps(arguments)}
        messages.append({"role": "assistant", "tool_calls": [{"id": "a", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": "a", "content": json.dumps({"item_id": f"item{idx}"})})
    path.write_text(json.dumps(messages))


def peer(links):
    import auditable
    from auditable.graph import session

    class Ready:
        name = id = "ready"
        version = "1"

        def to_steps(self, rows):
            edges = ([session.DependencyEdge(on, session.Grade.OBSERVED) for on in row] for row in rows)
            return [session.Step(idx, "agent", "tool_call", deps) for idx, deps in enumerate(edges)]

    return auditable.analyze_run(links, adapter=Ready(), ground=False)


def best(function, repeat):
    return min(timeit.repeat(function, gc.enable, number=1, repeat=repeat))


def main(folder, quick):
    environment = os.environ | {"AUDITABLE_DIR": str(folder / "ledger")}
    count = 20_000 if quick else 100_000
    try:
        for case in "peer", "prepare", *SHAPES, "nested", "ledger", "file":
            subprocess.run([sys.executable, __file__, case, str(count)], cwd=folder, env=environment, check=True)
    finally:
        stop_ledger(folder / "ledger")


def _against_peer():
    heading("analyze_run: 1,000 steps with two edges each, best of several")
    for shape in "random", "chain":
        rows = links(shape, 1000)
        record(shape, rows)
        ours = {
            "in memory": best(lambda rows=rows: analyze_run(trace_of(rows)), 15),
            "from the ledger": best(lambda shape=shape: analyze_run(shape), 15),
        }
        print(f"  {shape}:", ", ".join(f"{seconds * 1000:.1f} ms {how}" for how, seconds in ours.items()))
        if not (importlib.util.find_spec("auditable") and importlib.util.find_spec("networkx")):
            print("  No comparison: install auditable[graph]==0.3.0.")
            continue
        theirs = best(lambda rows=rows: peer(rows), 3)
        expected = {row.idx: round(row.score, 9) for row in peer(rows).ranked}
        same = {row.idx: round(row.score, 9) for row in analyze_run(shape).ranking} == expected
        print(
            f"  {shape}: auditable takes {theirs:.2f} s in memory. Its scores are {'the same' if same else 'OTHERS'}."
        )
        for how, seconds in ours.items():
            ratio(f"{shape}, {how}, over auditable ({theirs / seconds:.0f} times faster)", seconds / theirs, 0.02)


def _prepare(count):
    heading(f"analyze_run: {count:,} steps, each case in a new process. Peak resident memory in GB")
    record("large", links("random", count))
    write_messages(Path("messages.json"), links("random", count))


def _large(case, count):
    run = "large" if case in ("ledger", "file") else nested(count) if case == "nested" else trace_of(links(case, count))
    began = time.perf_counter()
    report = analyze_file("messages.json")[0] if case == "file" else analyze_run(run)
    seconds = time.perf_counter() - began
    assert report.state == "scored" and len(report.to_dict()["graph"]["nodes"]) == count
    ratio(f"{case}: {seconds:.1f} s", _peak_bytes() / 1e9, 1)


def _peak_bytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts at that of the parent process.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


if __name__ == "__main__":
    case, count = sys.argv[1], int(sys.argv[2])
    if case == "peer":
        _against_peer()
    elif case == "prepare":
        _prepare(count)
    else:
        _large(case, count)
