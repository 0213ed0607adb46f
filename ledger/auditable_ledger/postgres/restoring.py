"""Put a backup into an empty PostgreSQL database. Every host refuses it until `ledger recover`."""

import contextlib

from .. import faults
from ..audit.backup import checked_backup
from ..audit.verify import IS_BACKUP, Verified, lineage_of, snapshot
from ..directory import Directory
from ..errors import Unavailable
from .directory import FleetDirectory
from .identity import HostKey
from .loading import alone_in, digest_secret, load, origin_in, require_founder
from .upgrade import open_store


def restore(source: Directory, directory: FleetDirectory) -> Verified:
    verified = checked_backup(source, directory)
    with (
        snapshot(source) as backup,
        contextlib.closing(open_store(directory.store)) as target,
        alone_in(target),
    ):
        if origin_in(target):
            raise Unavailable(
                f"nothing was restored, since {directory.shown} holds a ledger. Restore into an empty database or "
                "schema; to keep the address, rename the old one and make it anew."
            )
        secret, lineage = digest_secret(backup, source, directory), lineage_of(backup)
        takes_key = HostKey.in_hand(directory) is None and source.signing_key.exists()
        if not lineage.in_fleet:
            require_founder(lineage, source if takes_key else directory)
        # What the directory still has is newer. With a checkpoint, its agents begin no new ledger meanwhile.
        if takes_key:
            directory.publish(directory.signing_key, source.signing_key.read_bytes(), 0o600)
        directory.publish(directory.checkpoint, (backup.note() or "").encode(), directory.mode())
        load(backup, target, secret)
        target.db.execute("UPDATE ledger_state SET damage = ?", (IS_BACKUP,))
        faults.point("restore.before_database")
    return verified
