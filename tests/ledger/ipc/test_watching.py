"""A writer that has stopped looking at its files, since nothing changed for a while, still notices when they go."""

import contextlib
import os
import sqlite3
import time
from types import SimpleNamespace

import pytest

from auditable_ledger import clock
from auditable_ledger import system as watching
from auditable_ledger.audit.verify import verify
from auditable_ledger.directory import Directory
from auditable_ledger.ipc import spool
from auditable_ledger.server.ingest import Segment
from auditable_ledger.sqlite.service import SqliteService
from auditable_ledger.system import LOOK_EVERY, SETTLE, Watch
from auditable_ledger.tlog.record import Body, Entry


@pytest.fixture
def moment(monkeypatch):
    """The watches' clock, which moves only when told to."""
    found = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(watching, "time", SimpleNamespace(monotonic=lambda: found.now))
    return found


@pytest.fixture
def directory(tmp_path):
    found = Directory(tmp_path / "watched")
    found.create()
    return found


def settle(moment, look):
    look(), look()
    moment.now += SETTLE + 0.01
    look()
    time.sleep(0.02)  # past one step of the file system's own clock


def entry():
    return Entry(Body("step", clock.new_id(), clock.now()))


@pytest.fixture
def service(directory, moment):
    with contextlib.closing(SqliteService(directory)) as found:
        settle(moment, lambda: (found.commit([entry()]), found.intake.refresh(hurried=True)))
        yield found


@pytest.mark.parametrize(
    "change",
    [
        lambda path: (path / "new").touch(),
        lambda path: (path / "a").unlink(),
        lambda path: (path / "a").replace(path / "b"),
        lambda path: path.rename(path.with_name("elsewhere")),
        lambda path: (path.rename(path.with_name("elsewhere")), path.mkdir()),
    ],
)
def test_a_change_of_names_is_seen_at_once(directory, moment, change):
    for name in "ab":
        (directory.path / name).touch()
    watch = Watch(directory.path)
    settle(moment, watch.may_have_changed)
    (directory.path / "a").write_text("the same file")
    assert not watch.may_have_changed()
    change(directory.path)
    assert watch.may_have_changed()


def test_a_directory_s_time_is_not_trusted_while_it_is_fresh_nor_for_long(directory, moment):
    watch = Watch(directory.path)
    answers = []
    for seconds in 0, 0, SETTLE - 0.01, 0.02, 0, LOOK_EVERY - 0.01, 0.02, 0:
        moment.now += seconds
        answers.append(watch.may_have_changed())
    assert answers == [True, True, True, True, False, False, True, False]


def test_a_settled_writer_does_not_read_the_times_of_its_files(service, monkeypatch):
    looked_at = []
    with monkeypatch.context() as patch:
        for look in os.stat, os.fstat:
            patch.setattr(os, look.__name__, lambda what, look=look: looked_at.append(what) or look(what))
        service.commit([entry()])
    assert set(looked_at) == {str(service.directory.path)}


@pytest.mark.parametrize("keeps_times", [True, False])
def test_a_settled_writer_does_not_commit_to_a_deleted_wal(service, directory, monkeypatch, keeps_times):
    if not keeps_times:
        monkeypatch.setattr(Watch, "may_have_changed", lambda self: False)
    for suffix in "wal", "shm":
        os.unlink(f"{directory.database}-{suffix}")
    service.commit([entry()])
    with contextlib.closing(sqlite3.connect(f"file:{directory.database}?mode=ro", uri=True)) as db:
        assert db.execute("select count(*) from records").fetchone() == (service.size(),) == (5,)


def test_a_settled_writer_puts_a_deleted_checkpoint_back(service, directory):
    directory.checkpoint.unlink()
    service.commit([entry()])
    assert directory.read_checkpoint() == service.note() and verify(directory).records == 5


def test_a_hurried_look_finds_a_new_process_s_records_and_an_old_one_s(service, directory, moment):
    with contextlib.closing(spool.Spool(directory)) as outbox:
        for _ in range(2):
            outbox.append(entry())
            service.intake.refresh(hurried=True)
            assert service.intake.everything()
            service.drain(service.intake.everything(), 1000)
            settle(moment, lambda: service.intake.refresh(hurried=True))
    assert service.size() == 6


def test_a_hurried_look_tries_an_unreadable_spool_file_again(service, directory, moment, monkeypatch):
    def refuse(segment):
        raise PermissionError("not yours")

    with contextlib.closing(spool.Spool(directory)) as outbox:
        outbox.append(entry())
        settle(moment, lambda: service.intake.refresh(hurried=True))
        with monkeypatch.context() as patch:
            patch.setattr(Segment, "scan", refuse)
            service.intake.refresh(hurried=True)
        assert service.intake.unreadable and not service.intake.everything()
        service.intake.refresh(hurried=True)
        assert service.intake.everything() and not service.intake.unreadable
