import contextlib
import itertools

import pytest

import support


@pytest.fixture
def store(postgres_url):
    """Here the `ledger` and `sidecar` fixtures make the test's own process a host."""
    return postgres_url


@pytest.fixture
def new_host(tmp_path, store):
    from support.hosts import Host

    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def make(**variables):
            host = Host(tmp_path / f"host-{next(numbers)}", store, **variables)
            stack.callback(host.close)
            return host

        yield make
        for process in support.started:  # or they would start their sidecars again
            process.kill()
            process.wait()
