"""Commands that check the ledger, or let others check it: verify, bundle, key and checkpoint."""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from auditable_ledger import saved
from auditable_ledger.errors import Unavailable, VerificationError
from auditable_ledger.ipc import protocol

from .. import evidence
from .._config.settings import catch_up
from ..report.checks import remembered
from . import output
from .common import BadInput, CheckFailed, bad_input, existing_ledger, file_outside

if TYPE_CHECKING:
    from auditable_ledger.tlog.keyring import Fleet, Keyring
    from auditable_ledger.tlog.note import Checkpoint, VerifierKey


def _checkpoints_option(help: str) -> Callable[[output.F], output.F]:
    place = click.Path(exists=True, allow_dash=True)
    return click.option("--checkpoint", "checkpoints", type=place, multiple=True, metavar="FILE", help=help)


def _read_notes(places: tuple[str, ...]) -> list[str]:
    """Each place is a file of checkpoints, or a directory of such files."""
    notes = []
    for place in places:
        names = [place]
        if os.path.isdir(place):
            names = sorted(str(path) for path in Path(place).iterdir() if path.is_file() and path.name[0] != ".")
        if not names:
            raise BadInput(f"{place} holds no checkpoint.")
        for name in names:
            with click.open_file(name, "rb") as file:
                found = saved.notes_in(file.read(saved.NOTES_BYTES + 1))
            if not found:
                raise BadInput(
                    f"{name} is not a signed checkpoint in UTF-8, or is over {saved.NOTES_BYTES >> 20} MiB. "
                    "Save one from `auditable checkpoint`."
                )
            notes += found
    return list(dict.fromkeys(notes))


@click.command()
@click.argument("bundle", type=click.File("rb"), required=False)
@click.option(
    "--key", metavar="VKEY", help="A verifier key, of now or of before a rotation, that must be the signer's."
)
@_checkpoints_option("Earlier checkpoints that the ledger must extend: a file or a directory. Can be repeated.")
@click.option(
    "--as-is", is_flag=True, help="Change nothing: commit no spooled record, and keep no failure. For a copy."
)
@click.option("--chain", is_flag=True, help="Check only hashes, links and signatures: no payload or derived table.")
@output.json_option
def verify(
    bundle: BinaryIO | None, key: str | None, checkpoints: tuple[str, ...], as_is: bool, chain: bool, as_json: bool
) -> None:
    """Check every record, the signatures and the derived tables; or check a BUNDLE, with no ledger."""
    from auditable_ledger.tlog.note import BadNote, VerifierKey

    try:
        pinned = None if key is None else VerifierKey.parse(key.lstrip("\ufeff"))
    except BadNote as error:
        raise BadInput(f"--key is not usable: {error}. `auditable key` prints one.") from None
    if bundle and chain:
        raise BadInput("--chain is for a ledger. A bundle is always checked whole.")
    earlier = _read_notes(checkpoints)
    try:
        if bundle:
            _verify_bundle(bundle, pinned, earlier, as_json)
        else:
            _verify_ledger(pinned, earlier, as_is, chain, as_json)
    except VerificationError as error:
        if as_json:
            output.as_json({"ok": False, "seq": error.seq, "cause": error.cause})
        else:
            output.say(f"FAILED: {error}.")
        raise SystemExit(1) from None


def _verify_ledger(pinned: "VerifierKey | None", earlier: list[str], as_is: bool, chain: bool, as_json: bool) -> None:
    from auditable_ledger.audit.verify import verify

    directory = existing_ledger().directory
    if not as_is:
        catch_up()
    with contextlib.nullcontext() if as_is else remembered(directory, pinned=bool(pinned or earlier), whole=not chain):
        verified = verify(directory, key=pinned, earlier=earlier, chain_only=chain)
    if as_json:
        scope = {"key_confirmed": pinned is not None, "checked": "chain" if chain else "all"}
        output.as_json({"ok": True, **dataclasses.asdict(verified), **scope})
        return
    rest = (
        "its signatures. Payloads and derived tables were not checked" if chain else "the derived tables agree with it"
    )
    output.echo(f"OK: {verified.records} records, one chain, and {rest}.")
    _signers(verified.key, verified.earlier_keys, verified.fleet)
    if pinned is None:
        output.echo("The ledger itself names that key. To confirm it, pass --key with a copy kept elsewhere.")
    if earlier:
        output.echo(f"Earlier checkpoints that it extends: {len(earlier)}.")
    elif directory.read_checkpoint() is None:
        output.echo("There is no checkpoint here but the database's, so lost records would not show.")
    if verified.erased:
        output.echo(f"Payloads erased, each by a recorded erasure: {verified.erased}.")
    for gap in verified.gaps:
        output.say(f"Gap at record {gap['seq']}: {gap.get('cause')}")
    if verified.is_backup:
        output.echo("This is a backup. Gates refuse it until `auditable ledger recover` has run.")
    if directory.erasing.exists():
        output.echo("An erasure is not finished. It waits for a reader to end, or for room on the disk.")


def _signers(key: str, earlier_keys: list[str], fleet: "Fleet | None") -> None:
    if fleet:
        output.say(*fleet.lines())
    output.say(f"{'The fleet was begun by' if fleet else 'Signed by'} {key}")
    for retired in reversed(earlier_keys):
        output.say(f"Before a rotation, by {retired}")


def _verify_bundle(file: BinaryIO, pinned: "VerifierKey | None", earlier: list[str], as_json: bool) -> None:
    from auditable_ledger.audit.bundle import verify
    from auditable_ledger.audit.parsing import MOST_BYTES, NotABundle

    try:
        verified = verify(file.read(MOST_BYTES + 1), key=pinned, earlier=earlier)
    except NotABundle as error:
        raise BadInput(f"the file was not checked: {error}.") from None
    if as_json:
        output.as_json({"ok": True, **dataclasses.asdict(verified), "proves": "inclusion, not completeness"})
        return
    output.say(*verified.summary[3:])
    where = f"a signed ledger of {verified.ledger_records}"
    output.echo(f"\nOK: {verified.records} records of the run {output.text(verified.run)} are in {where}.")
    _signers(verified.key, [], verified.fleet)
    if pinned is None:
        output.echo("The signer is unconfirmed: anyone can make a bundle. Pass --key with a key obtained elsewhere.")
    if earlier:
        output.echo(f"It extends your checkpoints, which already covered {verified.witnessed} of these records.")
    if verified.erased:
        output.echo(f"Payloads erased, each by a recorded erasure: {verified.erased}.")
    if verified.fleet:
        output.echo("Those are the keys that the bundle shows. Its maker could leave out a host, or a revocation.")
    output.echo("A bundle proves inclusion, not completeness: the run may have records that it leaves out.")


@click.command()
@click.argument("run")
@click.option(
    "-o",
    "--output",
    "path",
    required=True,
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="The file to write, or - for standard output.",
)
@_checkpoints_option("Earlier checkpoints that the reader holds. The bundle proves that the ledger extends them.")
def bundle(run: str, path: str, checkpoints: tuple[str, ...]) -> None:
    """Write one run's records, with their proofs and a summary, for an outsider to verify."""
    directory = existing_ledger().directory
    target = file_outside(directory, path)
    with bad_input(LookupError):
        data = evidence.bundle(run, checkpoints=_read_notes(checkpoints))
    if target is None:
        with click.open_file(path, "wb") as file:
            file.write(data)
        return
    directory.publish(target, data, 0o600, replace=True)
    output.say(f"Wrote {path}. Give its reader the output of `auditable key` by another way.")


def _signed() -> tuple[str, "Keyring"]:
    from auditable_ledger.audit.verify import keyring_of, snapshot

    directory = existing_ledger().directory
    catch_up()
    with snapshot(directory) as store:
        return store.note() or "", keyring_of(store)


def latest_checkpoint() -> tuple[str, "Checkpoint"]:
    from auditable_ledger.tlog.note import BadNote

    note, keyring = _signed()
    try:
        return note, keyring.open(note)
    except BadNote as error:
        raise CheckFailed(f"the ledger's checkpoint is not valid: {error}. Run `auditable verify`.") from None


@click.command()
@output.json_option
def checkpoint(as_json: bool) -> None:
    """Print the latest signed checkpoint, to keep elsewhere."""
    note, opened = latest_checkpoint()
    if as_json:
        output.as_json({"origin": opened.origin, "size": opened.size, "root": opened.root.hex(), "note": note})
    else:
        click.echo(note.encode(), nl=False)


@click.command()
@click.option("--rotate", is_flag=True, help="First replace the signing key: in a fleet, this host's.")
@click.option("--to", type=click.Path(dir_okay=False), metavar="FILE", help="Rotate to this key, which stays in FILE.")
@output.json_option
def key(rotate: bool, to: str | None, as_json: bool) -> None:
    """Print the public key that verifies this ledger."""
    from auditable_ledger.server.signing import read_key
    from auditable_ledger.tlog.keyring import fleet_of

    if to is not None:
        if not rotate:
            raise BadInput("--to belongs with --rotate.")
        with bad_input(Unavailable):
            read_key(Path(to := os.path.abspath(to)))
    rotated = existing_ledger().ask_as_owner(protocol.Rotate(uuid.uuid4().hex, to), str) if rotate else None
    keyring = _signed()[1]
    *earlier, signer = map(str, keyring.keys)
    if as_json:
        fleet = fleet_of(keyring)
        more = {"fleet": dataclasses.asdict(fleet), "ledger_key": signer} if fleet else {}
        output.as_json({"key": rotated or signer, "earlier_keys": earlier} | more)
    else:
        output.say(rotated or signer)


COMMANDS = [verify, bundle, key, checkpoint]
