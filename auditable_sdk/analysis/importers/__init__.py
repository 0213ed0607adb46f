"""Read other programs' traces. Each format has an adapter, which takes only what the agents said and did."""

from collections.abc import Iterator, Sequence

from ..trace import Adapter, Record, Trace, TraceError
from .inference import infer
from .messages import Anthropic, OpenAI, TauBench, WhoAndWhen
from .spans import OpenTelemetry

# The more particular a format, the earlier it is tried.
ADAPTERS: dict[str, Adapter] = {a.name: a for a in (TauBench(), WhoAndWhen(), OpenTelemetry(), Anthropic(), OpenAI())}


def choose(records: Sequence[Record], adapter: Adapter | str | None) -> Adapter:
    if isinstance(adapter, str):
        if adapter.lower() not in ADAPTERS:
            raise TraceError(f"there is no format called {adapter!r}. There are {', '.join(ADAPTERS)}.")
        return ADAPTERS[adapter.lower()]
    if adapter is not None:
        return adapter
    for candidate in ADAPTERS.values():
        if any(candidate.detect(record.value) for record in records):
            return candidate
    where, value = records[0]
    has = f"It has the keys {', '.join(map(str, list(value)[:8])) or '(none)'}. " if isinstance(value, dict) else ""
    raise TraceError(
        f"{where}: this is in no known format. {has}Expected are messages with a `role`, a run with `messages`, "
        "`traj` or `history`, or OpenTelemetry spans. Another format needs an adapter."
    )


def traces(records: Sequence[Record], adapter: Adapter) -> Iterator[Trace]:
    """Where an adapter gives no dependencies, they are inferred from what the steps hold."""
    for trace in adapter.read(records):
        if not any(step.depends_on for step in trace.steps):
            infer(trace)
        yield trace
