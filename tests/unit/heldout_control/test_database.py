"""Each database's version and migrations, on real files and in real processes."""

import multiprocessing
import os
import signal
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from heldout.errors import InputError
from heldout_control.database import Database, Schema

TABLES = "CREATE TABLE runs (run INTEGER PRIMARY KEY, terms TEXT NOT NULL);"
# Applied twice it fails, and applied in part it loses the terms.
MOVE_TERMS = """
CREATE TABLE inputs (run INTEGER, terms TEXT NOT NULL, note TEXT DEFAULT 'a;b');  -- one; or more
INSERT INTO inputs (run, terms) SELECT run, terms FROM runs;
ALTER TABLE runs DROP COLUMN terms
"""
FIRST = Schema("example", TABLES, migrations=[])
SECOND = replace(FIRST, migrations=[MOVE_TERMS])


def capitalise(db):
    for run, terms in db.rows("SELECT run, terms FROM inputs"):
        with db.transaction():
            db.rows("UPDATE inputs SET terms = ? WHERE run = ?", terms.upper(), run)


THIRD = replace(FIRST, migrations=[MOVE_TERMS, capitalise])


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "example.sqlite"
    Database(path, FIRST).rows("INSERT INTO runs VALUES (1, 'digits'), (2, 'reviews')")
    return path


def contents(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())


def test_migrations_run_in_order_and_keep_the_rows(path):
    db = Database(path, THIRD)
    assert db.rows("SELECT * FROM inputs") == [(1, "DIGITS", "a;b"), (2, "REVIEWS", "a;b")]
    assert db.rows("SELECT * FROM runs") == [(1,), (2,)]
    assert contents(path)[0] == 3


def test_only_the_missing_migrations_run(path):
    Database(path, SECOND).rows("INSERT INTO inputs (run, terms) VALUES (3, 'later')")
    assert Database(path, THIRD).one("SELECT terms FROM inputs WHERE run = 3") == "LATER"


def test_a_new_database_is_like_a_migrated_one(tmp_path):
    for schema in (FIRST, SECOND, THIRD):
        Database(tmp_path / "old", schema)
    Database(tmp_path / "new", THIRD)
    assert contents(tmp_path / "new") == contents(tmp_path / "old")


def test_a_current_database_opens_without_writing_or_waiting_for_a_writer(path):
    before = path.read_bytes()
    with Database(path, FIRST).transaction():
        assert Database(path, FIRST).one("SELECT count(*) FROM runs") == 2
    assert path.read_bytes() == before


@pytest.mark.parametrize("version", [3, -1])
def test_an_unknown_version_is_refused_untouched(path, version):
    Database(path, FIRST).rows(f"PRAGMA user_version = {version}")
    before = path.read_bytes()
    with pytest.raises(InputError) as refusal:
        Database(path, SECOND)
    assert str(refusal.value) == (
        f"the example database {path} is of version {version}, from a later release. "
        "This release reads up to version 2. Upgrade heldout."
    )
    assert path.read_bytes() == before


@pytest.mark.parametrize("bad", ["INSERT INTO inputs (run) VALUES (3)", "SELECT 'unfinished"])
def test_an_error_half_way_leaves_the_old_version(path, bad):
    before = path.read_bytes()
    with pytest.raises(InputError, match=r"example database.*1 to version 4: .*It is unchanged"):
        Database(path, replace(FIRST, migrations=[MOVE_TERMS, capitalise, bad]))
    assert path.read_bytes() == before
    assert Database(path, THIRD).one("SELECT count(*) FROM inputs") == 2


def die(db):
    db.rows("PRAGMA cache_size = 1")  # so that uncommitted pages reach the file
    db.rows("INSERT INTO inputs VALUES (3, zeroblob(1000000), '')")
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_half_way_leaves_the_old_version(path):
    before, size = contents(path), path.stat().st_size
    fatal = replace(FIRST, migrations=[MOVE_TERMS, die])
    child = multiprocessing.get_context("fork").Process(target=Database, args=(path, fatal))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert path.stat().st_size > size
    assert Database(path, FIRST).one("SELECT terms FROM runs") == "digits"
    assert contents(path) == before
    assert Database(path, THIRD).one("SELECT terms FROM inputs") == "DIGITS"


@pytest.mark.parametrize("new", [False, True])
def test_processes_that_all_saw_the_old_version_migrate_once(path, monkeypatch, new):
    if new:
        path.unlink()
    context = multiprocessing.get_context("fork")
    together, transaction = context.Barrier(3), Database.transaction

    def after_the_others(db):
        together.wait(60)
        return transaction(db)

    monkeypatch.setattr(Database, "transaction", after_the_others)
    children = [context.Process(target=Database, args=(path, SECOND)) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert Database(path, SECOND).one("SELECT count(*) FROM inputs") == (0 if new else 2)


def test_a_later_release_that_migrates_first_is_not_undone(path, monkeypatch):
    transaction = Database.transaction

    def overtaken(db):
        monkeypatch.undo()
        Database(path, THIRD)
        return transaction(db)

    monkeypatch.setattr(Database, "transaction", overtaken)
    with pytest.raises(InputError, match=r"version 3, from a later release"):
        Database(path, SECOND)
    assert contents(path)[0] == 3
