"""What a query may not do, whoever connects; and how little a reader needs."""

import os
import subprocess

import pytest

import auditable_sdk as audit
import support
from auditable_ledger import reader
from auditable_ledger.errors import LedgerError, QueryError, Unavailable
from auditable_ledger.postgres.directory import located
from auditable_ledger.postgres.query import TookTooLong, pool
from auditable_sdk.testing import throwaway_ledger
from support import postgres
from support.commands import run, run_json

ENDLESS = "with recursive n (i) as (values (1) union all select i + 1 from n) select count(*) as endless from n"


@pytest.fixture(scope="module")
def url(postgres_server, tmp_path_factory):
    """A ledger of one call, which shares its schema with an application."""
    with postgres_server.schema() as url:
        with throwaway_ledger(tmp_path_factory.mktemp("host"), store=url):
            support.echo("hello")
            audit.flush()
        postgres.execute(
            url,
            """create table agent as select 'private' as word; create view spy as select * from ledger_secret;
            create function wipe(runs) returns int language sql as 'delete from agent returning 1';
            create view locker as select pg_advisory_lock(1)::text; create sequence counter""",
        )
        yield url


def schema_of(url):
    return url.rpartition("%3D")[2]


def ask(url, sql, seconds=None):
    with reader.reading(located("unused", url), seconds, by_index=False) as query:
        return list(query(sql, ()))


def sessions(server, condition):
    sql = f"select count(*) from pg_stat_activity where pid <> pg_backend_pid() and {condition}"
    return postgres.execute(server.superuser_url, sql)[0][0]


REFUSED = [
    "delete from records",
    "with gone as (delete from records returning 1) select * from gone",
    "with kept as (select 1) delete from records",
    "select * into copied from records",
    "select * from records for update",
    "explain analyze delete from records",
    "select 1; commit; delete from records",
    "set transaction read write",
    "copy records to stdout",
    "do $$ begin delete from records; end $$",
    "lock records",
    "select nextval('counter')",
    "select lo_create(0)",
    "select wipe(runs) from runs",
    "select r.wipe from runs as r",
    "select version()",
    "select * from ledger_secret",
    'table {schema}."ledger_secret"',
    r'select * from U&"ledger\005fsecret"',
    "select * from Ledger_Secret",
    r"select '\', digest_key from ledger_secret --'",
    r"select E'\\', digest_key from ledger_secret --'",
    "select $a$ $b$ $a$, digest_key from ledger_secret -- $b$",
    "select 1 -- \r, digest_key from ledger_secret",
    "select * from spy",
    "select * from locker",
    "select * from agent",
    "select (select word from {schema}.agent)",
    "select * from information_schema.columns",
    "select * from pg_stats",
    "select * from pg_catalog.pg_authid",
    "select query_to_xml('select * from ledger_' || 'secret', true, true, '')",
    "select table_to_xml(('ledger_' || 'secret')::regclass, true, true, '')::text::int",
    "select ts_stat('select digest_key::tsvector from ledger_' || 'secret')",
    "select pg_read_file('PG_VERSION')",
    "select \"pg_read_file\"/**/('PG_VERSION')",
    "select ('PG_VERSION'::text).lo_import",
    "select name.current_setting from unnest(array['data_directory']) as name",
    "select treat('data_directory' as current_setting)",
    "select treat('select digest_key::tsvector from ledger_' || 'secret' as ts_stat)",
    "select xmlparse(content 'a')",
    "select pg_catalog.lower('A')",
    "select pg_advisory_lock(1)",
    "select pg_terminate_backend(pg_backend_pid())",
    "select iif(1 = 1, set_config('role', 'none', false), '')",
    "select * from SET_CONFIG('statement_timeout', '0', false)",
]


@pytest.mark.parametrize("user", ["owner", "superuser"])
def test_statement_can_do_nothing_but_read_the_ledger(postgres_server, url, user):
    given = url if user == "owner" else f"{postgres_server.superuser_url}&{url.partition('?')[2]}"
    before, ((secret,),) = postgres.all_rows(url), postgres.execute(url, "select digest_key from ledger_secret")

    for sql in REFUSED * 2:
        with pytest.raises(QueryError) as refused:
            ask(given, sql.replace("{schema}", schema_of(url)))
        assert secret.strip() not in str(refused.value), sql

    assert postgres.all_rows(url) == before
    assert ask(given, "select r.agent, 1 as wipe from runs as r") == [{"agent": None, "wipe": 1}]
    assert ask(given, "select current_user as who") == [{"who": "ledger" if user == "owner" else "pg_read_all_data"}]


def test_another_tenants_ledger_cannot_be_read(url, postgres_url):
    with throwaway_ledger(store=postgres_url):
        support.echo("other")
        with pytest.raises(QueryError, match="may not read records"):
            audit.query(f"select * from {schema_of(url)}.records")


def test_host_that_never_joined_reads_and_makes_nothing(url, tmp_path):
    before = postgres.all_rows(url)

    assert len(support.cli_json("runs", env=os.environ | {"AUDITABLE_STORE": url})) == 1
    assert os.listdir(tmp_path) == [] and postgres.all_rows(url) == before


def test_empty_database_reads_as_no_ledger(postgres_url):
    with throwaway_ledger(store=postgres_url) as ledger:
        assert audit.query("select count(*) as n from actions") == [{"n": 0}]
        said = run("sql", "select 1", exit=2)
        assert "no ledger in postgresql://" in said and postgres.PASSWORD not in said and not ledger.dir.exists()
    with pytest.raises(LedgerError, match="no ledger"):
        ask(postgres_url, "select 1")
    assert postgres.all_rows(postgres_url) == ""


def test_newer_schema_is_refused_even_on_a_kept_connection(url):
    assert ask(url, "select 1")
    postgres.execute(url, "update ledger_state set version = version + 1")
    try:
        with pytest.raises(LedgerError, match="Upgrade auditable-sdk"):
            ask(url, "select 1")
    finally:
        postgres.execute(url, "update ledger_state set version = version - 1")


def test_role_with_only_select_on_the_public_tables_reads(postgres_server, url):
    role = f"reader_{schema_of(url)}"
    postgres.execute(postgres_server.superuser_url, f"create user {role} password 'only-reads'")
    tables = "records, runs, steps, touches, dependencies, actions, reviews"
    postgres.execute(url, f"grant usage on schema {schema_of(url)} to {role}; grant select on {tables} to {role}")

    with throwaway_ledger(store=url.replace(f"ledger:{postgres.PASSWORD}", f"{role}:only-reads")):
        assert run_json("sql", "select json_extract(args, '$.value') as v from steps") == [{"v": "hello"}]
        assert run_json("runs")[0]["steps"] == 1
        with pytest.raises(Unavailable, match="Grant its user SELECT"):
            audit.query("select * from payloads")


def test_standby_reads_and_a_restart_costs_no_query():
    with postgres.Server("fsync=off") as server:
        with throwaway_ledger(store=server.url):
            support.echo("hello")
            assert support.column("select name from steps") == ["echo"]
        server.crash()
        (server.home / "data" / "standby.signal").touch()
        server.start()

        assert postgres.execute(server.url, "select pg_is_in_recovery()") == [(True,)]
        with throwaway_ledger(store=server.url):
            assert support.column("select name from steps") == ["echo"] and run_json("verify")["ok"]
        server.crash()
        with pytest.raises(Unavailable, match="cannot be reached") as raised:
            ask(server.url, "select 1")
        assert postgres.PASSWORD not in str(raised.value)


def test_time_limit_stops_the_statement_and_binds_no_later_one(url):
    with pytest.raises(TookTooLong):
        ask(url, ENDLESS, 0.05)
    assert ask(url, "select count(*) as n from generate_series(1, 1000000)") == [{"n": 1000000}]


def test_signal_handlers_exception_reaches_the_caller_and_spoils_no_later_query(url):
    code = f"""
    import signal
    def give_up(*_):
        raise TimeoutError("mine")
    signal.signal(signal.SIGALRM, give_up)
    audit.query("select 1")
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        audit.query({ENDLESS!r})
    except TimeoutError as error:
        print(error, audit.query("select 1 as n"))
    """
    assert support.python(code, env=os.environ | {"AUDITABLE_STORE": url}) == "mine [{'n': 1}]\n"


def test_statement_ends_with_the_process_that_asked(postgres_server, url):
    running = "application_name = 'doomed' and state = 'active' and query like 'FETCH%'"
    environment = os.environ | {"AUDITABLE_STORE": f"{url}&application_name=doomed"}
    process = support.start(f"audit.query({ENDLESS!r})", env=environment, stdin=subprocess.DEVNULL)
    support.wait_until(lambda: sessions(postgres_server, running))
    process.kill()

    support.wait_until(lambda: not sessions(postgres_server, running))


def test_reader_holds_no_transaction_between_statements_and_soon_no_connection(postgres_server, url, monkeypatch):
    monkeypatch.setattr(pool, "KEPT_SECONDS", 0.1)
    with reader.reading(located("unused", f"{url}&application_name=brief")) as query:
        assert next(query("select * from generate_series(1, 1000) as n", ())) == {"n": 1}
        assert sessions(postgres_server, "application_name = 'brief' and state = 'idle'") == 1

    support.wait_until(lambda: not sessions(postgres_server, "application_name = 'brief'"))


def test_forked_child_leaves_its_parents_connection_alone(url):
    code = """
    from auditable_ledger.postgres.query import pool
    def backend():
        audit.query("select 1")
        return pool._pool.idle[-1][0].raw.info.backend_pid
    pool.KEPT_SECONDS = 60
    first = backend()
    if not os.fork():
        sys.exit(backend() == first)
    print(os.wait()[1], backend() == first)
    """
    assert support.python(code, env=os.environ | {"AUDITABLE_STORE": url}) == "0 True\n"
