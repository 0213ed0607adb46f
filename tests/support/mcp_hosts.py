"""MCP servers and clients that look the same on SDK 1.x and 2.x."""

import asyncio
import contextlib
import functools
import importlib
import os

import mcp
import pytest
from mcp import types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.lowlevel import Server
from mcp.shared import memory

import auditable_sdk as audit

V2 = hasattr(mcp, "Client")
_high = importlib.import_module("mcp.server.mcpserver" if V2 else "mcp.server.fastmcp")
Context = _high.Context
only_v1 = pytest.mark.skipif(V2, reason="for SDK 1.x")
only_v2 = pytest.mark.skipif(not V2, reason="for SDK 2.x")
MODES = ["auto", "legacy"] if V2 else ["auto"]


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        return asyncio.run(test(*args, **kwargs))

    return run


def high_level(name="shop", **options):
    return (_high.MCPServer if V2 else _high.FastMCP)(name, log_level="CRITICAL", **options)


def hints(**given):
    return types.ToolAnnotations.model_validate(given)


def add_low_level_tools(server, tools, annotations=None):
    """One handler for all of `tools`, which are plain functions by name."""
    listed = [{"name": n, "inputSchema": {"type": "object"}, "annotations": (annotations or {}).get(n)} for n in tools]
    listing = types.ListToolsResult.model_validate({"tools": listed})

    async def call(name, arguments):
        return types.CallToolResult(content=[types.TextContent(type="text", text=str(tools[name](**arguments)))])

    async def list_tools(*_):
        return listing

    if V2:
        server.add_request_handler("tools/list", types.PaginatedRequestParams, list_tools)
        server.add_request_handler("tools/call", types.CallToolRequestParams, lambda _, p: call(p.name, p.arguments))
    else:
        server.list_tools()(lambda: list_tools())
        server.call_tool()(call)


def low_level():
    return Server("shop")


def connect(server, mode="auto", **options):
    if V2:
        return mcp.Client(server, mode=mode, **options)
    return memory.create_connected_server_and_client_session(server, **options)


@contextlib.asynccontextmanager
async def over_stdio(*command, mode="auto", **options):
    """The official client. It passes on few environment variables, as it does for users."""
    store = {"AUDITABLE_STORE": os.environ["AUDITABLE_STORE"]}
    parameters = mcp.StdioServerParameters(command=str(command[0]), args=[*map(str, command[1:])], env=store)
    with open("stderr.log", "a") as log:
        if V2:
            async with mcp.Client(stdio_client(parameters, log), mode=mode, **options) as client:
                yield client
        else:
            async with stdio_client(parameters, log) as streams, mcp.ClientSession(*streams, **options) as session:
                await session.initialize()
                yield session


@contextlib.asynccontextmanager
async def over_http(url, mode):
    if V2:
        async with mcp.Client(url, mode=mode) as client:
            yield client
    else:
        async with streamable_http_client(url) as streams, mcp.ClientSession(*streams[:2]) as session:
            await session.initialize()
            yield session


def wire(model):
    return model.model_dump(by_alias=True, mode="json", exclude_none=True)


async def call(client, tool, meta=None, **arguments):
    return wire(await client.call_tool(tool, arguments, meta=meta))


def text(result):
    return "\n".join(block["text"] for block in result["content"])


def rows(sql, *params):
    return [tuple(row.values()) for row in audit.query(sql, params)]


def steps():
    return rows("select name, status from steps order by started_at")


def touches():
    return rows("select name, mode, resource, grade from touches join steps using (step_id) order by started_at, mode")
