"""The public name of `connect`, which needs no MCP SDK."""

from .mcp.proxy import connect

__all__ = ["connect"]
