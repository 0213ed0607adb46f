"""MCP: `sdk` instruments servers and clients, `proxy` stands before any stdio server, and `serve` is our own server."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .sdk import instrument

__all__ = ["instrument"]


def __getattr__(name: str) -> Any:
    """The proxy needs no MCP SDK, so `instrument` is imported when it is asked for."""
    if name != "instrument":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .sdk import instrument

    return instrument
