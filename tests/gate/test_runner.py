"""The threads from which an async gate asks the ledger."""

import asyncio
import threading

from auditable_sdk._gate.runner import AsyncRunner
from support import python, statuses, wait_until


def test_requests_in_turn_share_one_thread():
    async def main():
        return {await AsyncRunner().blocking(threading.current_thread) for _ in range(5)}

    (thread,) = asyncio.run(main())
    assert thread is not threading.current_thread()


def test_no_request_waits_behind_another_and_few_threads_stay():
    together = threading.Barrier(40, timeout=30)

    def meet():
        together.wait()
        return threading.current_thread()

    async def main():
        return await asyncio.gather(*(AsyncRunner().blocking(meet) for _ in range(40)))

    threads = asyncio.run(main())
    wait_until(lambda: sum(thread.is_alive() for thread in threads) <= 8)


def test_async_gates_work_in_a_forked_child_and_at_exit(sidecar):
    python("""
    import asyncio, atexit, os, signal
    import auditable_sdk as audit

    @audit.gate(policy=lambda state, action: (True, ""))
    async def pay():
        pass

    asyncio.run(pay())
    if os.fork() == 0:
        signal.alarm(30)
        asyncio.run(pay())
        os._exit(0)
    assert os.wait()[1] == 0
    atexit.register(lambda: asyncio.run(pay()))
    """)
    assert statuses() == ["committed"] * 3
