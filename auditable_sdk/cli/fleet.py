"""Commands for the hosts that share a ledger in PostgreSQL."""

import dataclasses
from typing import Literal

import click
import msgspec

from auditable_ledger.client.client import Client
from auditable_ledger.ipc import protocol

from .._config import settings
from . import output
from .common import BadInput, existing_ledger
from .sidecar import ledger


def _require_fleet() -> Client:
    if settings.client().directory.store is None:
        raise BadInput("only a fleet has hosts. Set AUDITABLE_STORE to the address of its PostgreSQL database.")
    return settings.client()


def _manage(what: Literal["admit", "revoke", "free"], subject: str) -> int:
    _require_fleet()
    return existing_ledger().ask_as_owner(protocol.Manage(what, subject), int)


def _key(text: str) -> str:
    from auditable_ledger.tlog.note import BadNote, VerifierKey

    try:
        return str(VerifierKey.parse(text.lstrip("\ufeff").strip().rstrip(".").strip("`")))
    except BadNote as error:
        raise BadInput(f"KEY is not usable: {error}. `auditable ledger hosts` and `ledger join` print keys.") from None


@ledger.command()
def join() -> None:
    """Join this host to the fleet now, as its first record would. On an empty database, start the ledger."""
    client = _require_fleet()
    client.ask(protocol.Quarantines(), msgspec.Raw)
    output.say(f"This host has joined {client.directory.shown}.")


@ledger.command()
@output.json_option
def hosts(as_json: bool) -> None:
    """List the fleet's hosts and keys."""
    _require_fleet()
    directory = existing_ledger().directory
    from auditable_ledger.postgres.hosts import roster

    output.rows(map(dataclasses.asdict, roster(directory) if directory.has_tables() else []), as_json, "No hosts yet.")


@ledger.command()
@click.argument("key")
def admit(key: str) -> None:
    """Let the host that has KEY join."""
    output.echo("Admitted." if _manage("admit", _key(key)) else "It could already join.")


@ledger.command()
@click.argument("key")
def revoke(key: str) -> None:
    """Retire another host's KEY for good. What it has signed still verifies."""
    output.echo("Revoked." if _manage("revoke", _key(key)) else "It was already revoked.")


@ledger.command()
@click.argument("host")
def free(host: str) -> None:
    """Break the leases of an unreachable HOST, given by its id. Those of an action in doubt stay."""
    if kept := _manage("free", host.strip().lower()):
        output.echo(f"Leases that stay until their actions are reconciled or resolved: {kept}. Any others are freed.")
        raise SystemExit(1)
    output.echo("It holds no lease now.")
