"""The example's tools on a stdio server, in whichever SDK this Python has. With an argument, it is instrumented."""

import importlib
import sys
from pathlib import Path

import mcp

from auditable_sdk.integrations.mcp import instrument

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
payables = importlib.import_module("payables")

V2 = hasattr(mcp, "Client")
module = importlib.import_module("mcp.server.mcpserver" if V2 else "mcp.server.fastmcp")
server = (module.MCPServer if V2 else module.FastMCP)("payables", log_level="ERROR")

for tool in payables.get_budget, payables.cut_budget, payables.pay:
    server.add_tool(tool if sys.argv[1:] else tool.__wrapped__)

if sys.argv[1:]:
    importlib.import_module("auditable_sdk").configure(dir=sys.argv[1])
    instrument(server)
server.run()
