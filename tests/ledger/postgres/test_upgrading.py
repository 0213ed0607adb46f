"""A fleet's ledger in the tables of an earlier release."""

import contextlib
import shutil
import signal

import pytest

import auditable_sdk as audit
import support
from auditable_ledger.audit.verify import verify
from auditable_ledger.errors import VerificationError
from auditable_ledger.schema import tables as schema
from support import ROOT, client, column, python, verified
from support.commands import run, run_json
from support.postgres import execute
from support.turns import host, refusal

FIXTURE = ROOT / "tests" / "fixtures" / "format-3-postgres"


@pytest.fixture
def store(postgres_url):
    name = postgres_url.rpartition("%3D")[2]
    script = (FIXTURE / "ledger.sql").read_text().replace("CREATE SCHEMA released;", "")
    execute(postgres_url, script.replace("released.", f"{name}."))
    return postgres_url


@pytest.fixture
def old(store):
    shutil.copytree(FIXTURE, "member")
    with host("member", store) as ledger:
        yield ledger


def version(store):
    return execute(store, "select version from ledger_state")[0][0]


def test_it_reads_and_verifies_until_a_writer_upgrades_it(old, store):
    assert run_json("verify")["records"] == 25
    assert column("select status from runs order by seq") == [None] * 4
    assert column("with mine as (select swept_at from actions) select count(*) from mine;") == [4]
    assert audit.query("select * from in_flight") == []
    assert "invoice-kept" in run("runs") and "pay" in run("report", "invoice-kept")
    before = audit.query("select action_id, status, key_digest, args, swept_at from actions order by seq")
    assert version(store) == 3
    assert verified().records == 25 and version(store) == schema.VERSION
    assert audit.query("select action_id, status, key_digest, args, swept_at from actions order by seq") == before


def test_a_kill_in_mid_upgrade_leaves_the_old_schema_whole(old, store):
    python("die_at('ledger.before_upgrade_commit'); audit.flush()", exit=-signal.SIGKILL)
    assert verify(client().directory).records == 25 and version(store) == 3
    assert verified().records == 25 and version(store) == schema.VERSION


def test_hosts_that_start_at_once_upgrade_it_once(old, store, new_host):
    hosts = [new_host(AUDITABLE_SIGNING_KEY=(FIXTURE / "signing.key").read_text()) for _ in range(3)]
    code = "input(); audit.gate(policy=lambda s, a: (True, ''), key='once', name='pay')(lambda: print('paid'))()"
    agents = [each.start(code) for each in hosts]
    for agent in agents:
        agent.stdin.write("\n"), agent.stdin.flush()
    assert "".join(map(support.finish, agents)) == "paid\n"
    assert verified().gaps == [] and version(store) == schema.VERSION


def test_a_host_that_may_not_join_upgrades_nothing(store):
    with host("stranger", store):
        assert "only admitted keys" in refusal()
    assert version(store) == 3


def test_grants_and_views_survive_and_reach_the_new_tables(old, store):
    execute(store, "create view mine as select gate from actions; grant select on actions, runs to public")
    verified()
    readable = "select has_table_privilege('public', %s, 'select')"
    tables = "runs", "actions", "in_flight", "run_entries", "ledger_secret"
    assert [execute(store, readable, [table])[0][0] for table in tables] == [True] * 4 + [False]
    assert len(execute(store, "table mine")) == 4


def test_a_users_table_of_a_new_name_is_left_alone(old, store):
    execute(store, "create table in_flight (flight text)")
    assert "something called in_flight" in refusal() and version(store) == 3
    execute(store, "alter table in_flight rename to flights")
    assert verified().gaps == [] and version(store) == schema.VERSION


@pytest.mark.parametrize("meddling", ["alter table runs add extra text", "drop table runs", "drop index keys"])
def test_tampering_fails_before_and_after_the_upgrade(old, store, meddling):
    execute(store, meddling)
    pytest.raises(VerificationError, verify, client().directory).match("runs|keys")
    with contextlib.suppress(audit.LedgerUnavailable):
        audit.flush()
    assert version(store) == schema.VERSION
    pytest.raises(VerificationError, verify, client().directory).match("runs|keys")
    assert "none of them lost" in run("ledger", "recover")
    assert verified().records == 26


def test_a_backup_of_it_restores(old, store, postgres_server, tmp_path):
    run("ledger", "backup", tmp_path / "backup")
    with postgres_server.schema() as url, host("restored", url):
        run("ledger", "restore", tmp_path / "backup")
        run("ledger", "recover")
        assert len(verified().gaps) == 1 and column("select count(*) from actions") == [4]
