"""However records are cut into batches, read ahead or packed into statements, the same ledger results."""

import contextlib
import itertools
import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from auditable_ledger import batch, clock, draining, intake, protocol, solo_service, spool
from auditable_ledger.directory import Directory
from auditable_ledger.errors import Unavailable
from auditable_ledger.merkle import Frontier, leaf_hash
from auditable_ledger.record import Body, Change, Entry, Step, chained, drafted
from auditable_ledger.solo_service import SoloService
from auditable_ledger.stores import questions, schema
from auditable_ledger.stores.sqlite import SqliteStore, connect_empty
from auditable_ledger.verify import verify


def call(number, size=10, run="r"):
    id, now = clock.new_id(), clock.now()
    args = Raw(b'"%b"' % (b"x" * size))
    return Entry(Body("step", id, now, run, step=Step(id, "ok", "call", now)), None, args, Raw(b"%d" % number))


@pytest.fixture
def directory(tmp_path):
    return Directory(tmp_path / "batches")


@pytest.fixture
def outbox(directory):
    with contextlib.closing(spool.Spool(directory)) as found:
        yield found


@pytest.fixture
def service(directory):
    with contextlib.closing(SoloService(directory)) as found, ThreadPoolExecutor(1) as found.hauler.helper:
        yield found


def drain(service, limits=(1 << 20,)):
    service.intake.refresh()
    for limit in itertools.cycle(limits):
        if not (targets := service.intake.everything()):
            break
        service.drain(targets, limit)
    with contextlib.closing(sqlite3.connect(f"file:{service.directory.database}?mode=ro", uri=True)) as db:
        return db.execute("select cast(result as int), salt from payloads order by seq").fetchall()


@given(st.lists(st.integers(0, 40), max_size=8))
def test_a_tree_grown_by_batches_is_the_one_grown_leaf_by_leaf(counts):
    singly, together = Frontier(), Frontier()
    for count in counts:
        leaves = [leaf_hash(b"%d" % (singly.size + number)) for number in range(count)]
        nodes = [node for leaf in leaves for node in singly.append(leaf)]
        assert together.extend(leaves, 2) == sorted(node for node in nodes if node[0] >= 2)
        assert (together.size, together.root()) == (singly.size, singly.root())


MOMENTS = st.sampled_from([f"2026-01-0{day}T00:00:00.000000Z" for day in (1, 2, 3)])
STEPS = st.builds(
    Step, st.sampled_from("stu"), st.sampled_from(["running", "ok"]), st.none() | st.just("n"), st.none() | MOMENTS
)
AGENTS = st.sampled_from([None, "", "a", "b"])
BODIES = st.builds(Body, st.just("step"), st.uuids().map(str), MOMENTS, st.sampled_from("pq"), AGENTS, STEPS)


@given(st.lists(BODIES, min_size=1, max_size=8), st.sampled_from([1, 75]))
def test_the_derived_tables_are_the_same_from_one_batch_as_from_single_records(bodies, repeats):
    records, _ = chained([drafted(Entry(body), "") for body in bodies[:1] * repeats + bodies[1:]], 0, None)
    tables = []
    for batches in [records], [[record] for record in records]:
        with contextlib.closing(SqliteStore(connect_empty())) as store:
            for together in batches:
                store.derive(together, [])
            tables.append([store.db.execute(f"select * from {table}").fetchall() for table in schema.TABLES])
    assert tables[0] == tables[1]


def test_records_of_any_size_arrive_once_and_in_order_whatever_the_batches(service, outbox):
    sizes = [10, 1000, 9000, 10, 300_000, 1000] * 10
    for number, size in enumerate(sizes):
        outbox.append(call(number, size))
    numbers, salts = zip(*drain(service, [200_000, 200_000, 1, 500_000, 20_000]), strict=True)
    assert list(numbers) == list(range(len(sizes))) and {len(bytes.fromhex(salt)) for salt in salts} == {16}
    assert len(set(salts)) == len(sizes) and verify(service.directory).gaps == []


def test_a_small_batch_stays_small_though_a_large_one_was_read_ahead(service, outbox):
    for number in range(600):
        outbox.append(call(number, 1000))
    service.intake.refresh()
    service.drain(service.intake.everything(), 200_000)
    before = service.size()
    service.drain(service.intake.everything(), 5000)
    assert 0 < service.size() - before < 10


def begin_backlog(service, outbox, entries):
    """Commit a first batch, so that the next, which begins with these entries, is read ahead."""
    for entry in [call(0, 150_000), *entries]:
        outbox.append(entry)
    outbox.append(call(99, 150_000))
    service.intake.refresh()
    service.drain(service.intake.everything(), 140_000)
    assert service.size() == 2


@pytest.fixture
def written_as_foreseen(monkeypatch):
    sizes, write = [], batch.Foreseen.write
    monkeypatch.setattr(batch.Foreseen, "write", lambda self, store: sizes.append(len(self)) or write(self, store))
    return sizes


def test_a_backlog_is_chained_ahead_across_its_segments(service, outbox, monkeypatch, written_as_foreseen):
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 300_000)
    for number in range(1000):
        outbox.append(call(number, 1000))
    assert len(service.directory.segments()) > 3
    assert [number for number, _ in drain(service, [200_000])] == list(range(1000))
    assert sum(written_as_foreseen) > 800 and verify(service.directory).records == 1001


def test_a_batch_chained_ahead_is_chained_again_if_a_gate_comes_first(service, outbox, written_as_foreseen):
    begin_backlog(service, outbox, [call(1)])
    service.commit([call(50)])
    assert [number for number, _ in drain(service)] == [0, 50, 1, 99]
    assert not written_as_foreseen and verify(service.directory).records == 5


def test_a_batch_chained_ahead_does_not_repeat_a_record_that_the_ledger_has(service, outbox):
    again = call(1)
    for entry in again, call(0, 150_000), again, call(2), call(99, 150_000):
        outbox.append(entry)
    assert [number for number, _ in drain(service, [140_000])] == [1, 0, 2, 99]
    assert verify(service.directory).records == 5


TWICE = call(1)
NO_SUCH_ACTION = Change("a", "committed", holder="a")


@pytest.mark.parametrize(
    ("entries", "numbers", "gap"),
    [
        ([TWICE, TWICE], [0, 1, 99], None),
        ([Entry(Body("rotation", "ours", clock.now()))], [0, 99], "only the ledger itself"),
        ([Entry(Body("outcome", "late", clock.now(), action=NO_SUCH_ACTION))], [0, 99], "not in the ledger"),
    ],
)
def test_what_is_read_ahead_is_admitted_like_the_rest(service, outbox, entries, numbers, gap):
    begin_backlog(service, outbox, entries)
    assert [number for number, _ in drain(service)] == numbers
    assert [gap in found["cause"] for found in verify(service.directory).gaps] == [True] * bool(gap)


def test_nothing_is_lost_if_the_commit_fails_while_the_next_batch_is_chained(service, outbox):
    begin_backlog(service, outbox, [call(1), call(2, 150_000), call(3)])
    service._writer.store.db.set_authorizer(lambda _, what, *__: sqlite3.SQLITE_DENY if what == "COMMIT" else 0)
    with pytest.raises(Unavailable, match="not authorized"):
        service.drain(service.intake.everything(), 160_000)
    assert [number for number, _ in drain(service)] == [0, 1, 2, 3, 99] and verify(service.directory).records == 6


def test_a_batch_of_small_records_is_limited_by_their_number(service, outbox, monkeypatch, written_as_foreseen):
    monkeypatch.setattr(draining, "_MOST_RECORDS", 100)
    for number in range(1500):
        outbox.append(call(number))
    assert len(drain(service, [140_000])) == 1500 and 90 < max(written_as_foreseen) < 110


def test_only_work_on_the_whole_ledger_keeps_its_temporaries_on_disk(service, directory, monkeypatch):
    def where(writer):
        return {0: "disk", 2: "memory"}[writer.store.value("PRAGMA temp_store")]

    directory.create()
    monkeypatch.setattr(solo_service, "recover", where)
    assert service.answer(protocol.Recover()) == "disk" and where(service._writer) == "memory"


def test_a_process_that_can_start_no_thread_still_drains(service, outbox, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    for number in range(5):
        outbox.append(call(number, 100_000))
    assert [number for number, _ in drain(service, [200_000])] == list(range(5))


def test_a_full_segment_is_watched_until_its_process_closes_it(service, outbox, monkeypatch):
    monkeypatch.setattr(intake, "SEGMENT_BYTES", 1)
    for number in range(3):
        outbox.append(call(number))
        assert len(drain(service)) == number + 1


def test_a_spool_file_that_is_cut_short_under_the_reader_becomes_a_gap(service, outbox, directory):
    outbox.append(call(0))
    service.intake.refresh()
    os.truncate(directory.spool / directory.segments()[0], 0)
    assert drain(service) == [] and "cut short" in verify(directory).gaps[0]["cause"]


def test_a_gate_does_not_wait_for_a_backlog_in_which_another_run_has_its_tag(service, outbox):
    ours = 'run "\N{SNOWMAN}"'
    other = next(run for run in map(str, itertools.count()) if spool.run_tag(run) == spool.run_tag(ours))
    outbox.append(call(0, 100_000, other), spool.run_tag(other))
    service.intake.refresh()
    assert service.intake.urgent(ours) == {} and service.intake.urgent(other) == service.intake.everything()
    outbox.append(call(1, 10, ours), spool.run_tag(ours))
    service.intake.refresh()
    assert service.intake.urgent(ours) == service.intake.everything() != {}


@pytest.mark.parametrize("at", ["x" * 27, "0001-01-01T00:00:00.+01:00Z", "0001-01-01T00:00:00+010000Z"])
def test_an_action_at_what_is_no_time_is_refused(service, directory, at):
    directory.create()
    refused = service.commit([Entry(Body("action", "a", at, "r", action=Change("a", "running", 0)))])
    assert "is not a time" in str(refused["a"])


def test_no_write_builds_a_temporary_table_to_decide_on_an_index():
    with contextlib.closing(connect_empty()) as db:
        for table in "records", "step_rows", "actions", "touches":
            nulls = [None] * len(SqliteStore(db).columns(table))
            program = db.execute(f"explain insert into {table} values ({', '.join('?' * len(nulls))})", nulls)
            assert "OpenEphemeral" not in [row[1] for row in program]


@pytest.mark.parametrize(
    ("index", "ask"),
    [
        ("waiting", questions.under_way),
        ("waiting", lambda store: questions.needing_attention(store, "")),
        ("held", lambda store: questions.held_without_key(store, "")),
        ("rare_records", lambda store: store.own_bodies("rotation", "fleet")),
        ("refused", lambda store: store.value(f"SELECT run_id FROM actions WHERE {schema.REFUSED}")),
        ("reversed", lambda store: store.value(f"SELECT run_id FROM actions WHERE {schema.REVERSED}")),
        ("failed_steps", lambda store: store.value(f"SELECT run_id FROM step_rows WHERE {schema.FAILED}")),
    ],
)
def test_rare_things_are_found_through_their_partial_indexes(index, ask):
    with contextlib.closing(SqliteStore(connect_empty())) as store:
        store.mark_current()
        statements = []
        store.db.set_trace_callback(statements.append)
        ask(store)
        plan = [row[3] for row in store.db.execute(f"explain query plan {statements[-1]}")]
    assert any(f"INDEX {index}" in line for line in plan), plan
    assert not [line for line in plan if line.startswith("SCAN") and "INDEX" not in line], plan
