"""Read one run from the ledger, with the findings that need more than its own steps: gates' records, and other runs.

Arguments and results are kept only as digests, which is enough to tell a repeat.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b

from auditable_ledger import queries
from auditable_ledger.queries import Row, first
from auditable_ledger.reader import Query
from auditable_ledger.tlog.record import Grade, decode_detail, decode_states

from .._recovery.statuses import DOUBTS
from .._values.diff import describe_changes
from .run_findings import Finding, Severity, brief, finding, from_steps, is_outside
from .trace import Dependency, Step, Trace

_Event = tuple[str, bool, int, str, str]  # when, whether a write, the step (-1 in another run), resource, run


@dataclass(frozen=True, slots=True)
class Upstream:
    """Step `node` of this run depends on a step of another."""

    node: int
    resource: str | None
    run_id: str | None
    step_id: str
    name: str | None


def version(query: Query, run_id: str) -> object:
    """Cheap to ask, and different once more of the run is recorded. None if there is no such run."""
    return tuple(first(query, queries.runs.VERSION, run_id).values()) or None


class RecordedRun:
    def __init__(self, query: Query, run_id: str) -> None:
        self._query, self._run = query, [run_id]
        self._steps: list[Step] = []
        self._idx: dict[str, int] = {}
        self.trace = Trace(self._steps, run_id)
        self.upstream: list[Upstream] = []
        self._read_steps()
        self.erased = sum(row["kind"] != "audit" for row in query(queries.steps.ERASED, self._run))
        self._events = self._read_touches()
        self._judged: set[int] = set()
        self._gate_findings = [found for row in self._rows(queries.actions.JUDGED) for found in self._read_action(row)]

    def findings(self) -> list[Finding]:
        return [*self._gate_findings, *self._overwritten(), *from_steps(self._steps, self._judged)]

    def _rows(self, sql: str) -> Iterator[Row]:
        """Rows about steps that arrived after the steps were read are left for next time."""
        return (row for row in self._query(sql, self._run) if row["step_id"] in self._idx)

    def _read_steps(self) -> None:
        for row in self._query(queries.steps.AS_BEGUN, self._run):
            step = Step(row["kind"], row["name"], row["agent"], row["status"], error=row["error"])
            step.args, step.result = _digest(row["args"]), _digest(row["result"])
            step.step_id, step.parent = row["step_id"], self._idx.get(row["parent_id"])
            self._idx[row["step_id"]] = len(self._steps)
            self._steps.append(step)

    def _read_touches(self) -> list[_Event]:
        events = []
        touched: dict[tuple[int, str], dict[str, None]] = defaultdict(dict)
        links: dict[int, dict[tuple[str, str | None], Grade]] = defaultdict(dict)
        merged: dict[str, dict[tuple[str, str], Grade]] = defaultdict(dict)
        for row in self._rows(queries.resources.EDGES):
            links[self._idx[row["step_id"]]][row["depends_on"], row["resource"] or None] = row["grade"]
        for row in self._rows(queries.resources.TOUCHES):
            idx, resource = self._idx[row["step_id"]], row["resource"]
            touched[idx, row["mode"]][resource] = None
            if is_outside(resource):
                events.append((row["at"], row["mode"] == "write", idx, resource, row["run_id"]))
            if row["merged"]:
                merged[resource][row["step_id"], row["at"]] = row["grade"]
            elif row["writer"]:
                links[idx].setdefault((row["writer"], resource), row["grade"])
        for resource, reads in merged.items():
            for reader, at, writers in _merged_writers(self._query(queries.resources.HISTORY, [resource])):
                for writer in writers if (reader, at) in reads else ():
                    links[self._idx[reader]].setdefault((writer, resource), reads[reader, at])
        for (idx, mode), resources in touched.items():
            setattr(self._steps[idx], f"{mode}s", tuple(resources))
        for idx in sorted(links):
            self._link(idx, links[idx])
        return events

    def _link(self, idx: int, grades: dict[tuple[str, str | None], Grade]) -> None:
        step, inside = self._steps[idx], []
        for (step_id, resource), grade in grades.items():
            if (on := self._idx.get(step_id)) is None:
                if (other := first(self._query, queries.steps.BRIEF, step_id)) and other["run_id"] != self.trace.id:
                    self.upstream.append(Upstream(idx, resource, other["run_id"], step_id, other["name"]))
                continue
            inside.append(Dependency(on, grade, resource))
            if resource is None and on < idx and (self._steps[on].kind, step.kind) == ("decision", "tool_call"):
                step.asked_by = on
        step.depends_on = inside

    def _read_action(self, row: Row) -> Iterator[Finding]:
        idx = self._idx[row["step_id"]]
        step, status, reason = self._steps[idx], row["status"], brief(row["reason"])
        ran = step.status != "refused"
        step.effect = ran and status != "failed"  # a failed action is known to have done nothing
        if step.asked_by is None and self._idx.get(row["decision_id"], idx) < idx:
            step.asked_by = self._idx[row["decision_id"]]
        reads = decode_detail(row["detail"]).reads if row["detail"] else {}
        moments = decode_states(row["states"]) if row["states"] else {}
        snapshot, before = moments.get("snapshot", {}), moments.get("before", {})
        if reads:
            self._judged.add(idx)
        for alias, read in reads.items():
            seen_at = [self._idx[read.step]] if read.step in self._idx else []
            if row["blind"] and ran and alias not in snapshot:
                message = f"acted on {read.resource}, whose state the run had not read. Only its gate saw it"
                yield finding("blind_write", "warning", idx, step, message, read.resource)
            elif changes := describe_changes({alias: read.resource}, snapshot, before):
                mattered = row["first_verdict"] == "ROLLBACK"
                severity: Severity = "note" if not mattered else "error" if ran else "warning"
                outcome = "Live state no longer justified it" if mattered else "That did not change the verdict"
                message = f"rested on a stale read ({brief(changes)}). {outcome}"
                action = "Have the agent read again just before it acts, and after each write of its own."
                yield finding("stale_read", severity, idx, step, message, read.resource, seen_at, action)
        if row["shadow"] and row["verdict"] not in (None, "ALLOW"):
            yield finding("refusal", "warning", idx, step, f"ran in shadow mode, but its gate objects: {reason}")
        if status in DOUBTS:
            _, what = DOUBTS[status]
            yield finding("effect_in_doubt", "error", idx, step, f"{what}: {brief(row['error'] or step.error)}")
        elif status == "compensated":
            yield finding("reversal", "warning", idx, step, f"was reversed after its commit: {reason}")

    def _overwritten(self) -> Iterator[Finding]:
        """Reads that another run or agent overwrote before the reader's next write, with no new read between."""
        steps, events = self._steps, self._events
        if not any(is_write for _, is_write, *_ in events):
            return
        others = [
            (row["at"], True, -1, row["resource"], row["run_id"])
            for row in self._query(queries.resources.OVERWRITES, self._run)
        ]
        readers: dict[str, dict[str | None, int]] = defaultdict(dict)
        moved: dict[str | None, dict[str, tuple[int, str]]] = defaultdict(dict)
        for _, is_write, idx, resource, run in sorted([*events, *others]):
            agent = steps[idx].agent if idx >= 0 else None
            if not is_write:
                if steps[idx].status != "error":
                    readers[resource][agent] = idx
                    moved[agent].pop(resource, None)
                continue
            step = steps[idx]
            for stale, (read_at, by) in moved.pop(agent, {}).items() if idx >= 0 else ():
                linked = stale in step.writes or any(link.on == read_at for link in step.depends_on)
                severity: Severity = "error" if stale in step.writes else "warning" if linked else "note"
                message = f"acted after {by} had overwritten {stale}, which was last read at step {read_at}"
                if read_at != idx or linked:
                    yield finding("stale_read", severity, idx, step, message, stale, [read_at])
            if idx < 0 or step.status == "ok":
                for reader in [name for name in readers[resource] if idx < 0 or (agent and name and name != agent)]:
                    by = f"run {run}" if idx < 0 else f"agent {agent}"
                    moved[reader][resource] = readers[resource].pop(reader), by


def _merged_writers(history: Iterator[Row]) -> Iterator[tuple[str, str, list[str]]]:
    """For each read of a resource whose writes add up: the step, the time, and the writers that it rests on.

    A writer that had read the resource stands for those whose writes it saw. That leaves the same steps
    depending on each other, with edges in proportion to a conversation's length instead of its square.
    """
    writers: dict[str, None] = {}
    seen: dict[str, list[str]] = {}
    for row in history:
        step = row["step_id"]
        if row["mode"] == "read":
            seen[step] = [writer for writer in writers if writer != step]
            yield step, row["at"], seen[step]
            continue
        for covered in seen.pop(step, []) if row["scope"] == "merge" else list(writers):
            writers.pop(covered, None)
        writers[step] = None


def _digest(text: str | None) -> bytes | None:
    return None if text is None else blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
