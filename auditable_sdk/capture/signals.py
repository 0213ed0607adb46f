"""Recording swallows its own failures, but not an exception that a signal handler raised in the middle of it.

That is how SIGALRM timeouts and task runners' soft time limits reach a program.
"""

import signal
import traceback

_NUMBERS = signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU


def reraise_if_from_handler(error: Exception) -> None:
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in _NUMBERS}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
