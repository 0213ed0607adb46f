"""Three hosts race on one budget, while a sidecar is killed and the database crashes."""

import json
import select

import pytest

import support
from auditable_ledger.audit.verify import verify
from support import finish, postgres, wait_until

INVOICES, AMOUNT = 60, 70
AGENT = f"""
import json, random, payments
audit.configure(timeout=60)
note = audit.tool(lambda text: text)
invoices = [str(number) for number in range({INVOICES})]
random.Random(sys.argv[1]).shuffle(invoices)
told = {{}}
for invoice in invoices:
    note(f"{{sys.argv[1]}}:{{invoice}}")
    while invoice not in told:
        try:
            told[invoice] = payments.pay("ops", invoice, Decimal({AMOUNT}))
        except audit.ActionBlocked:
            told[invoice] = None
        except (audit.LedgerUnavailable, audit.ActionInDoubt):
            time.sleep(0.05)
audit.flush()
print(json.dumps(told))
"""


@pytest.fixture
def server():
    """Its own, since it is going to crash. That leaves the system's cache intact, so syncs would add nothing."""
    if not postgres.programs():
        support.missing("PostgreSQL")
    with postgres.Server("fsync=off") as made:
        yield made


@pytest.fixture
def store(server):
    return server.url


def test_no_overspend_no_double_payment_nothing_lost_and_one_chain(server, new_host, funds):
    hosts = [new_host() for _ in range(3)]
    agents = [host.start(AGENT, number) for number, host in enumerate(hosts)]  # all at once, on an empty database

    def after(payments):
        wait_until(lambda: len(funds.paid()) >= payments)
        assert not select.select([agent.stdout for agent in agents], [], [], 0)[0], "the race was over too soon"

    wait_until(lambda: all((host.dir / "checkpoint").exists() for host in hosts))
    after(5)
    hosts[0].signal_sidecar()
    after(len(funds.paid()) + 3)
    server.crash()
    hosts[1].signal_sidecar()
    server.start()
    told = [json.loads(finish(agent)) for agent in agents]

    paid = funds.paid()
    assert len(paid) == len(set(paid)) == 3000 // AMOUNT
    assert funds.left() == 3000 % AMOUNT
    assert told[0] == told[1] == told[2]
    assert {invoice for invoice, receipt in told[0].items() if receipt} == set(paid)

    def column(sql):
        return sorted(row[0] for row in postgres.execute(server.url, sql))

    assert column("select key from actions where status = 'committed'") == sorted(f"pay/{n}" for n in paid)
    assert set(column("select status from actions")) <= {"committed", "blocked", "failed"}
    notes = column("select result from steps where name = '<lambda>'")
    assert notes == sorted(f'"{host}:{invoice}"' for host in range(3) for invoice in range(INVOICES))
    kept = [host.client.directory.read_checkpoint() for host in hosts]
    assert verify(hosts[2].client.directory, earlier=kept).gaps == []
    assert column("select count(*) from records where kind = 'ledger'") == [1]
    assert len({host.key for host in hosts}) == 3
    assert len({(host.dir / "digest.key").read_text() for host in hosts}) == 1
    wait_until(lambda: column("select count(*) from leases") == [0])
