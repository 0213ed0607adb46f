"""Sweeps from inside the proxy, for a server whose state lives in its own process."""

import time
from collections.abc import Callable

from ..._gate.runner import Runner
from ..._recovery.sweep import one_pass
from ..._values.encode import describe
from .relay import Relay

_MOST_COMPENSATIONS = 10


def keep_sweeping(relay: Relay, pause: float, say: Callable[[str], None]) -> None:
    """Speaks of an action only when its lot changes."""
    said: list[str] = []

    def should_stop() -> bool:
        return relay.is_closing or not relay.child.is_running

    while not should_stop():
        time.sleep(pause)
        if not relay.is_open or should_stop():
            continue
        with relay.sweeping:
            try:
                runner = Runner()
                results = runner.finish(one_pass(runner, False, _MOST_COMPENSATIONS, False, should_stop))
                notable = [r for r in results if r.error or (r.verdict, r.status) != ("ALLOW", "committed")]
                lines = [f"{r.action_id} {r.gate} {r.verdict} {r.status} {r.error or r.reason}" for r in notable]
            except Exception as error:
                lines = [f"the sweep failed: {describe(error)}"]
            for line in lines:
                if line not in said:
                    say(line)
            said = lines
