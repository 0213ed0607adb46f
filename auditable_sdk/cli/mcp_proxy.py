"""`mcp proxy`, and `mcp sweep` for the actions that it gated."""

import contextlib
import copy
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

import click

from .._config.settings import seconds
from . import output, recovery
from .common import BadInput
from .mcp import mcp

_REST_IS_THE_SERVERS = {"allow_interspersed_args": False}


@contextlib.contextmanager
def _loading(config: str | None) -> Iterator[None]:
    from ..integrations.mcp_proxy.config import ConfigError

    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except ConfigError as error:
        raise BadInput(f"{output.text(config)}: {output.text(error)}") from None


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """From here on a policy that prints writes to stderr, and one that prompts finds no input."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return incoming, outgoing


@mcp.command(context_settings=_REST_IS_THE_SERVERS)
@click.option("--config", metavar="FILE", help="TOML or JSON that declares reads, writes, sources and gates.")
@click.option("--sweep-every", metavar="DURATION", help="Also sweep, through this same server, after each such pause.")
@click.argument("command", nargs=-1, required=True)
def proxy(config: str | None, sweep_every: str | None, command: tuple[str, ...]) -> None:
    """Stand in front of the stdio MCP server that COMMAND starts: record its calls, and gate them."""
    from ..integrations.mcp_proxy.config import Config, load
    from ..integrations.mcp_proxy.relay import Relay
    from ..integrations.mcp_proxy.watcher import keep_sweeping

    try:
        pause = None if sweep_every is None else seconds(sweep_every, "--sweep-every")
    except ValueError as error:
        raise BadInput(output.text(error)) from None
    if pause == 0 or (pause and config is None):
        raise BadInput("--sweep-every needs --config, and a pause longer than zero, as in --sweep-every 60s.")
    streams = _take_streams()
    try:
        with _loading(config):
            relay = Relay(Config() if config is None else load(config), command, *streams)
    except OSError as error:
        raise BadInput(f"{output.text(command[0])} cannot be started: {error.strerror}. Give its full path.") from None
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, _leave)
    if pause:
        threading.Thread(target=keep_sweeping, args=(relay, pause, _warn), daemon=True).start()
    status = relay.run()
    raise SystemExit(status if status >= 0 else 128 - status)


def _warn(line: str) -> None:
    output.echo(output.text(line), err=True)


def _leave(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # what follows is short, and records the calls that were cut off
    raise SystemExit(128 + number)


@mcp.command("sweep", context_settings=_REST_IS_THE_SERVERS)
@click.option("--config", metavar="FILE", required=True, help="The proxy's config.")
@click.argument("command", nargs=-1, required=True)
@click.pass_context
def sweep_proxied(ctx: click.Context, /, config: str, command: tuple[str, ...], **options: Any) -> None:
    """Sweep the actions that a proxy gated, reading and compensating through the server that COMMAND starts."""
    from ..integrations.mcp_proxy import connect

    with _loading(config):
        connection = connect(config, command)
    with connection:
        ctx.invoke(recovery.sweep, modules=(), **options)


sweep_proxied.params += [copy.copy(option) for option in recovery.sweep.params if isinstance(option, click.Option)]
