"""Named points at which a test can pause, raise or kill the process. They do nothing otherwise."""

from collections.abc import Callable

handler: Callable[[str], None] | None = None


def point(name: str) -> None:
    if handler is not None:
        handler(name)
