"""The `mcp serve` command."""

import contextlib
import os
import signal
import socket
from typing import Any

import click

from .._config import settings
from . import output
from .common import BadInput, parsed_time_limit
from .mcp import mcp


@mcp.command()
@click.option(
    "--transport",
    type=click.Choice(["stdio", "http"], case_sensitive=False),
    default="stdio",
    help="How clients connect.",
)
@click.option("--host", metavar="HOST", help="Listen here. Default: NINE_AUDIT_HOST, or else 127.0.0.1.")
@click.option("--port", metavar="PORT", help="Default: NINE_AUDIT_PORT, or else 9527. With 0, any free port.")
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A name by which clients reach it.")
@click.option("--allow-origin", "origins", metavar="URL", multiple=True, help="An Origin that clients may send.")
@click.option("--no-ledger", is_flag=True, help="Offer only the three nine-dimension tools.")
@click.option("--time-limit", metavar="DURATION", default="10s", show_default=True, help="For each ledger question.")
def serve(
    transport: str,
    host: str | None,
    port: str | None,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    no_ledger: bool,
    time_limit: str,
) -> None:
    """Serve the nine-dimension auditor, and read-only questions to the ledger.

    Over HTTP, the ledger's tools need a bearer token in AUDITABLE_MCP_TOKEN. So does listening off loopback.
    """
    from ..integrations.mcp_server import server as serving

    limit = parsed_time_limit(time_limit)
    token = os.environ.pop("AUDITABLE_MCP_TOKEN", None)  # no child process needs it
    withheld = transport == "http" and token is None and not no_ledger  # any user of the machine can reach a port
    server = serving.build(serving.Toolbox(None if no_ledger or withheld else settings.client().directory, limit))
    if transport == "http":
        host = (host or os.environ.get("NINE_AUDIT_HOST", "")).strip().strip("[]") or "127.0.0.1"
        _serve_http(server, host, _port(port), hosts, origins, token, withheld)
    elif host or port or hosts or origins:
        raise BadInput("--host, --port, --allow-host and --allow-origin need --transport http.")
    else:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # else Ctrl-C waits for one more line of input
        serving.serve_stdio(server)


def _port(given: str | None) -> int:
    text = (given or os.environ.get("NINE_AUDIT_PORT", "")).strip() or "9527"
    if not (text.isdecimal() and len(text) <= 5 and int(text) <= 65535):
        name = "--port" if given else "NINE_AUDIT_PORT"
        raise BadInput(f"{name} is {output.text(text)}. Give a port from 0 to 65535.")
    return int(text)


def _serve_http(
    server: Any,
    host: str,
    port: int,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    token: str | None,
    withheld: bool,
) -> None:
    from ..integrations.mcp_server import web

    try:
        # IPv4 first, where a name has both.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        guard = web.Guard(str(address[0]), token and token.strip(), [host, *hosts], origins)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise BadInput(
            output.text(f"cannot listen on {host}:{port}: {error}. Give another --host or --port.")
        ) from None
    except ValueError as error:
        raise BadInput(output.text(error)) from None
    with listener, contextlib.suppress(KeyboardInterrupt):
        name = f"[{host}]" if ":" in host else host
        output.echo(f"Serving MCP at http://{output.text(name)}:{listener.getsockname()[1]}{web.PATH}", err=True)
        if withheld:
            output.echo("The ledger's tools are left out. To offer them, set AUDITABLE_MCP_TOKEN.", err=True)
        web.serve_http(server, guard, listener)
