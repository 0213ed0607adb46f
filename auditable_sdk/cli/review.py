"""Commands for a person's decisions: review and quarantine."""

import contextlib
import dataclasses
import json
import shlex
import sys
from typing import Any

import click
import msgspec

from .._gate.recorded import load_one
from .._recovery import review as decisions
from .._recovery.quarantine import in_force, release
from .._recovery.quarantine import quarantine as impose
from .._recovery.review_queue import Review, digest, live_states, open_reviews
from . import output
from .common import BadInput, bad_input, existing_ledger, import_modules, ledger_to_show, login
from .output import F


def _signed(command: F) -> F:
    by = click.option("--by", default=login, metavar="NAME", help="Who decides. Default: your login name.")
    return by(click.option("--note", help="Why, for the record.")(command))


def _deciding() -> contextlib.AbstractContextManager[None]:
    existing_ledger()
    return bad_input(LookupError, ValueError)


@click.group()
def review() -> None:
    """See and decide what waits for a person."""


@review.command("list")
@click.argument("modules", metavar="[MODULE]...", nargs=-1)
@output.json_option
def list_reviews(modules: tuple[str, ...], as_json: bool) -> None:
    """List what waits for a person, with what the agent saw and what has changed.

    Name the MODULE that defines the gates and sources to have the live state read.
    """
    import_modules(modules)
    ledger_to_show()
    with contextlib.redirect_stdout(sys.stderr):
        reviews = open_reviews()
    if as_json:
        output.json_rows(map(dataclasses.asdict, reviews))
        return
    for found in reviews:
        output.say(f"{found.action_id}  {found.gate}  {found.status}")
        shown = {"key": found.key, "opened": found.opened_at, "why": found.reason, "arguments": found.args}
        shown |= {"the agent saw": found.snapshot, "the agent never read": ", ".join(found.unread)}
        shown |= {"true now" if found.live else "last recorded": found.latest, "not read now": found.obstacle}
        if found.unread:
            shown["changed since first read"] = found.difference
        else:
            shown["difference"] = found.difference or (found.latest and ("none" if found.live else "none on record"))
        output.fields(shown | _commands(found, modules), "  ")
        output.echo()
    if not reviews:
        output.echo("No review is open.")
    elif any(found.latest and not (found.live or found.obstacle) for found in reviews):
        output.echo("To see what is true now, name your gates' module: auditable review list MODULE")


def _commands(found: Review, modules: tuple[str, ...]) -> dict[str, str]:
    approve, reject, resolve = (
        f"auditable review {name} {shlex.quote(found.action_id)}" for name in ("approve", "reject", "resolve")
    )
    if found.status == "pending_review":
        shown = f" {shlex.join(modules)} --state {found.state}" if found.live and found.latest and modules else ""
        return {"to approve": approve + shown, "to reject": reject}
    if found.status != "committed":
        return {"to answer": f"{resolve} --happened (or --did-not-happen)"}
    reverse = reject if "reject" in found.answers else "its gate cannot, since it has no compensate"
    return {"to keep it": approve, "to reverse it": reverse, "if reversed by hand": f"{resolve} --reversed"}


@review.command()
@click.argument("action_id")
@click.argument("modules", metavar="[MODULE]...", nargs=-1)
@click.option("--state", metavar="DIGEST", help="The live state that `review list MODULE` showed, which it is for.")
@_signed
def approve(action_id: str, modules: tuple[str, ...], state: str | None, by: str, note: str | None) -> None:
    """Let a held call run once, or keep a committed action."""
    if bool(modules) != (state is not None):
        raise BadInput("MODULE and --state go together. `auditable review list MODULE` prints the whole command.")
    import_modules(modules)
    with _deciding(), contextlib.redirect_stdout(sys.stderr):
        if state is None:
            decisions.approve(action_id, by=by, note=note)
        elif isinstance(live := live_states([load_one(action_id).id])[action_id], str):
            raise ValueError(f"the live state cannot be read: {live}.")
        elif digest(live) != state:
            raise ValueError("the live state has moved since it was listed. Look at it again before deciding.")
        else:
            decisions.approve_shown(action_id, live, by=by, note=note)
    output.say(f"Approved {action_id}.")


@review.command()
@click.argument("action_id")
@_signed
def reject(action_id: str, by: str, note: str | None) -> None:
    """Refuse a held call, or have the next sweep reverse a committed action."""
    with _deciding():
        decisions.reject(action_id, by=by, note=note)
    pending = load_one(action_id).stored.status == "committed"
    output.say(f"Rejected {action_id}.{' It is not reversed until the next sweep.' * pending}")


@review.command()
@click.argument("action_id")
@click.option("--happened/--did-not-happen", default=None, help="What you found, at the provider.")
@click.option("--reversed", "by_hand", is_flag=True, help="It had committed, and you reversed it by hand.")
@click.option("--result", metavar="JSON", help="What repeats of its key should return.")
@_signed
def resolve(
    action_id: str, happened: bool | None, by_hand: bool, result: str | None, by: str, note: str | None
) -> None:
    """Say whether an action in doubt, or a failed compensation, happened; or that you reversed an action."""
    if (happened is not None) == by_hand:
        raise BadInput("say one of --happened or --did-not-happen, or --reversed.")
    try:
        value: Any = None if result is None else json.loads(result)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"--result is not JSON ({error}). Quote text twice, as in --result '\"sent\"'.") from None
    with _deciding():
        decisions.resolve(action_id, happened=happened, reversed=by_hand, result=value, by=by, note=note)
    output.say(f"Resolved {action_id}.")


@click.command()
@click.argument("resource", required=False)
@click.option("--release", "releasing", is_flag=True, help="End the quarantine.")
@_signed
@output.json_option
def quarantine(resource: str | None, releasing: bool, by: str, note: str | None, as_json: bool) -> None:
    """Hold every gate that reads RESOURCE, then list the quarantines in force.

    A final * covers every resource that starts with the rest. With no RESOURCE, only lists.
    """
    if releasing and resource is None:
        raise BadInput("name the resource to release.")
    with _deciding():
        if resource is not None and releasing:
            release(resource, by=by)
        elif resource is not None:
            impose(resource, by=by, reason=note)
    output.rows(map(msgspec.structs.asdict, in_force()), as_json, "Nothing is quarantined.")


COMMANDS = [review, quarantine]
