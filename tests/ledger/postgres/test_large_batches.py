"""A large batch takes shortcuts into PostgreSQL. What comes of them is what would come of its records one by one."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import Raw

from auditable_ledger import clock
from auditable_ledger.audit.verify import verify
from auditable_ledger.ipc.spool import Spool
from auditable_ledger.postgres.directory import located
from auditable_ledger.postgres.fitting import fit
from auditable_ledger.postgres.service import FleetService
from auditable_ledger.postgres.store import present
from auditable_ledger.tlog.record import Body, Entry, Step
from support.postgres import execute


@pytest.fixture
def new_service(tmp_path, store):
    with contextlib.ExitStack() as stack:

        def make(name):
            (directory := located(tmp_path / name, store)).create()
            service = stack.enter_context(contextlib.closing(FleetService(directory)))
            service.reader.helper = stack.enter_context(ThreadPoolExecutor(1))
            assert service.size()
            return service

        yield make


def step(id=None, run=None, status="ok", size=10):
    own, now = clock.new_id(), clock.now()
    named = Step(id, status) if id else Step(own, status, "call", now)
    return Entry(Body("step", own, now, run or id or own, step=named), args=Raw(b'"%b"' % (b"x" * size)))


def test_the_names_that_a_table_has_are_found_whatever_their_order_and_letters(new_service):
    db, draw = new_service("a")._writer.store.db, random.Random(9)
    endings = [a + b + c for a in "0aB_" for b in ["", *'9Z ,"\\{é\uffff\U0001f600'] for c in ["", *"1f"]]
    names = [*{series * 22 + ending: None for series in "aBé" for ending in endings}, "", "NULL", "run-1"]
    for share in 0, 0.01, 0.1, 0.5, 1:
        stored = {name for name in names if draw.random() < share}
        with db.transaction("BEGIN"):
            db.execute("DELETE FROM run_records")
            db.copy("run_records", ["text", "int8"], [(name, 0) for name in stored])
        for count in 0, 5, 100, 300, 2000:
            asked = draw.choices(names, k=count)
            assert present(db, "run_records", "run_id", asked) == stored & set(asked)


def test_new_ids_take_one_statement_however_many_they_are(new_service, monkeypatch):
    service = new_service("a")
    service.commit([step() for _ in range(100)])
    db, sent = service._writer.store.db, []
    monkeypatch.setattr(db, "execute", lambda *args, send=db.execute: sent.append(args[1]) or send(*args))
    ids = [clock.new_id() for _ in range(1000)]
    assert not present(db, "client_ids", "id", ids) and sent == [([ids[0]], [ids[-1]])]


def test_a_large_batch_may_repeat_records_end_steps_and_join_runs(new_service, store):
    service = new_service("a")
    begun = [step(status="running") for _ in range(100)]
    service.commit(begun[:80])
    ends = [step(entry.body.id) for entry in begun]
    service.commit([*begun[70:], *ends, *(step(run=entry.body.id) for entry in begun), *ends])
    assert execute(store, "select status, count(*) from steps group by 1") == [("ok", 200)]
    assert execute(store, "select count(*) from runs") == [(100,)] and not verify(service.directory).gaps


@pytest.mark.parametrize("odd", ["a\0", "a" * 1000], ids=["zero", "long"])
@pytest.mark.parametrize("count", [0, 100])
def test_two_ids_that_are_one_in_the_tables_do_not_stop_their_batch(new_service, store, odd, count):
    service = new_service("a")
    alike = [Entry(Body("step", id, clock.now())) for id in (odd, fit(odd))]
    before = service.size()
    assert not service.commit([*alike, *(step() for _ in range(count))])
    assert verify(service.directory).records == before + 2 + count


@pytest.mark.parametrize("others_write", [False, True])
def test_a_backlog_arrives_whole_whether_or_not_another_host_moves_the_head(new_service, store, others_write):
    flooding, other = new_service("a"), new_service("b")
    with contextlib.closing(Spool(flooding.directory)) as spool:
        for _ in range(12):
            spool.append(step(size=150_000))
    flooding.intake.refresh()
    while targets := flooding.intake.everything():
        flooding.drain(targets, 140_000)
        if others_write:
            other.commit([step()])
    assert execute(store, "select count(*) from steps") == [(12 + 12 * others_write,)]
    assert not verify(flooding.directory).gaps
