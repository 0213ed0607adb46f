"""What an erasure leaves in PostgreSQL's own files, and on the other hosts."""

import os
import re
from pathlib import Path

import psycopg
import pytest

import auditable_sdk as audit
from auditable_ledger import faults
from auditable_sdk import evidence
from support import all_bytes, allow, client, column, echo, verified, wait_until
from support.commands import run
from support.postgres import execute
from support.turns import host, pay

FILES = """with tables as (select oid, reltoastrelid from pg_class
        where relnamespace = %s::regnamespace or relname = 'pg_statistic')
    select pg_relation_filepath(oid) from pg_class where relkind in ('r', 't', 'i')
        and (oid in (select oid from tables) or oid in (select reltoastrelid from tables))"""


@pytest.fixture
def on_disk(store, postgres_server):
    """How often a text is in the files of the ledger's tables, indexes and TOAST, and of the planner's statistics."""

    def count(text):
        execute(postgres_server.superuser_url, "checkpoint")
        paths = execute(store, FILES, execute(store, "select current_schema()")[0])
        data = postgres_server.home / "data"
        return sum((data / path).read_bytes().count(text.encode()) for (path,) in paths)

    return count


def serve(name):
    refund = audit.gate(policy=allow, key="refund/{name}", writes=["customer/{name}"], name="refund")
    with audit.run(re.sub("[a-z]", "", name)):
        echo(name), echo(name)
        echo("".join(f"{os.urandom(200).hex()}{name}" for _ in range(30)))  # too large for its row, even compressed
        refund(lambda name: name)(name)
    audit.flush()


@pytest.mark.parametrize("others", [["Yusuf"], []], ids=["among others", "to the last payload"])
def test_the_text_is_in_no_dead_row_toast_index_or_statistic(store, on_disk, others):
    name = f"Z{os.urandom(4).hex().translate(str.maketrans('0123456789', 'ghijklmnop'))}"
    with host("a", store):
        for each in name, *others:
            serve(each)
        execute(store, "analyze payloads, touches, actions")
        samples = f"select count(*) from pg_stats where concat(most_common_vals, histogram_bounds) like '%{name}%'"
        assert execute(store, samples) != [(0,)] and on_disk(name) > 60
        run("erase", "--run", "Z")
        assert execute(store, samples) == [(0,)] and on_disk(name) == 0 and all(map(on_disk, others))
        assert name.encode() not in all_bytes(Path("a")) and verified().erased


def test_an_old_snapshot_is_reported_and_another_host_finishes(store, on_disk):
    with psycopg.connect(store) as reader, host("a", store):
        serve("Xenia")
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("select 1")  # it locks no table, so only the dead rows show that it is there
        audit.configure(timeout=0.5)
        assert "still in the database's files" in run("erase", "--run", "X", exit=1) and on_disk("Xenia")
        audit.configure(timeout=10)
        assert pay("meanwhile")
    with host("b", store):
        echo(1), audit.flush()
        wait_until(lambda: not execute(store, "table erasing"))
        assert on_disk("Xenia") == 0 and "not finished" not in run("verify")


def test_each_host_blanks_its_spool_now_or_on_its_return(store, new_host):
    def spooled(other):
        return b"".join(path.read_bytes() for path in (other.dir / "spool").iterdir())

    near, away = new_host(), new_host()
    code = "audit.tool(lambda name: name)('Zelda'); audit.flush(); print(flush=True); input()"
    for agent in [other.start(code) for other in (near, away)]:
        agent.stdout.readline()
    away.client.stop()
    with host("a", store):
        assert evidence.erase(text="Zelda", by="privacy").payloads == 2
        wait_until(lambda: b"Zelda" not in spooled(near))
        assert b"Zelda" in spooled(away)
        away.client.flush()
        assert b"Zelda" not in spooled(away) and column("select count(*) from steps") == [2] and not verified().gaps


def test_what_another_host_records_while_the_copy_is_made_is_chosen_too(store, new_host, monkeypatch):
    other = new_host()

    def meanwhile(point):
        if point == "erase.after_copy":
            other.run("audit.tool(lambda name: name)('Zelda too'); audit.flush()")

    with host("a", store):
        echo("Zelda"), client().flush()
        monkeypatch.setattr(faults, "handler", meanwhile)
        assert evidence.erase(text="Zelda", by="privacy").payloads == verified().erased == 2
