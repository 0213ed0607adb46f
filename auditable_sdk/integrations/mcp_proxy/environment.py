"""The environment of the server behind the proxy. It is what is being audited, so it gets none of the ledger's secrets.

This keeps them out of its logs, its children and any tool that shows its environment. It is no sandbox.
"""

import os

from auditable_ledger.address import JOIN_VARIABLE, STORE_VARIABLE, address_of
from auditable_ledger.clock import OFFSET_VARIABLE

from ..._config.settings import THROWAWAY_VARIABLE

# What a server needs to record to the same ledger. Any other variable of ours is taken for a secret.
_SETTINGS = "AUDITABLE_DIR", "AUDITABLE_MODE", "AUDITABLE_EXPECT", JOIN_VARIABLE, STORE_VARIABLE
_OF_TESTS = OFFSET_VARIABLE, THROWAWAY_VARIABLE
_LIBPQ_CREDENTIALS = "PGPASSWORD", "PGPASSFILE", "PGSERVICEFILE", "PGSSLKEY", "PGSSLPASSWORD"
_SHORTEST_TRACED = 16  # a shorter secret, such as "postgres", can be in another variable by chance


def _is_secret(name: str) -> bool:
    return name in _LIBPQ_CREDENTIALS or (name.startswith("AUDITABLE_") and name not in _SETTINGS + _OF_TESTS)


def without_secrets() -> dict[str, str]:
    """Also leaves out a copy under another name, as after `AUDITABLE_STORE=$DATABASE_URL`."""
    secrets = [value.strip() for name, value in os.environ.items() if _is_secret(name)]
    store = address_of(os.environ.get(STORE_VARIABLE))

    def is_copy(value: str) -> bool:
        if store and (other := address_of(value)) and other.url == store.url != store.bare_url:
            return True
        return any(len(secret) >= _SHORTEST_TRACED and secret in value for secret in secrets)

    kept = {name: value for name, value in os.environ.items() if not (_is_secret(name) or is_copy(value))}
    return kept | {STORE_VARIABLE: store.bare_url} if store else kept
