"""Check as much of the ledger as a report can afford, and say exactly how much that was."""

from auditable_ledger.audit import bundle
from auditable_ledger.audit.verify import verify
from auditable_ledger.directory import Directory
from auditable_ledger.errors import LedgerError, VerificationError

from ..checks import last_failure, remembered
from .model import Integrity, Scope

MOST_VERIFIED = 20_000  # records; a larger ledger is verified whole only on request

_KEY = "Whose key this is: the ledger itself names it. Compare it with a copy kept elsewhere."
_REWRITE = "A rewrite by the key's holder. Only a checkpoint kept out of their reach shows one."


def check(directory: Directory, run_id: str, scope: Scope) -> Integrity:
    failure = last_failure(directory)
    if failure and (failure.pinned or scope != "ledger"):  # this check could not find it again
        return Integrity(False, scope, str(failure))
    if scope == "none":
        return Integrity(None, scope, "Nothing was verified. `auditable verify` checks the ledger.")
    try:
        with remembered(directory, whole=scope == "ledger"):
            return _ledger(directory) if scope == "ledger" else _run(directory, run_id)
    except VerificationError as error:
        cause = str(error).removeprefix("no bundle was made: ").removesuffix(". Run `auditable verify`")
        return Integrity(False, scope, f"Verification failed: {cause}.")
    except LedgerError as error:
        return Integrity(None, "none", f"Nothing was verified: {str(error).rstrip('.')}.")


def _ledger(directory: Directory) -> Integrity:
    verified = verify(directory)
    checked = [
        f"The hash, link and payload of each of the ledger's {verified.records:,} records.",
        "The signed checkpoints, in the database and beside it.",
        "That the tables from which this report was made agree with the records.",
    ]
    summary = f"The whole ledger verifies: {verified.records:,} records, one chain, signed."
    if verified.erased:
        summary += f" The payloads of {verified.erased:,} were erased, and the erasure is recorded."
    if verified.gaps:
        summary += " It records a gap, where records were lost: `auditable verify` says where."
    skipped = [_KEY, _REWRITE, *([verified.fleet.caveat()] if verified.fleet else [])]
    return Integrity(True, "ledger", summary, checked, skipped, verified.records, verified.root, verified.key)


def _run(directory: Directory, run_id: str) -> Integrity:
    data = bundle.make(directory, run_id)
    proven = bundle.verify(data)
    summary = f"The run's {proven.records:,} records are in the signed ledger of {proven.ledger_records:,}."
    checked = ["The hash and payload of each of the run's records, and its Merkle proof against the signed checkpoint."]
    skipped = [
        "Other runs' records, and the tables from which this report was made: `auditable verify` checks those.",
        _KEY,
        _REWRITE,
        *([proven.fleet.caveat()] if proven.fleet else []),
    ]
    return Integrity(True, "run", summary, checked, skipped, proven.ledger_records, proven.root, proven.key)
