import contextlib
import sqlite3
from pathlib import Path

import pytest

from benchfleet import LabError
from benchfleet.store import schema
from benchfleet.store.database import Store
from helpers import raises


def opened():
    return contextlib.closing(Store(Path("store")))


@pytest.fixture(autouse=True)
def a_store_with_a_row(own_home):
    with opened() as store:
        assert store.row("PRAGMA journal_mode")[0] == "wal"
        store.rows("INSERT INTO agents (name, offer) VALUES ('a', '{}')")


def test_a_migration_keeps_what_was_stored_and_an_older_release_then_refuses_it(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ["ALTER TABLE agents ADD rack DEFAULT 3"]])
        with opened() as store:
            assert tuple(store.row("SELECT * FROM agents")) == ("a", "{}", 3)
    with raises("version_mismatch", LabError):
        opened()


def test_a_migration_that_fails_changes_nothing(monkeypatch):
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ["DELETE FROM agents", "NONSENSE"]])
    with pytest.raises(LabError):
        opened()
    with contextlib.closing(sqlite3.connect("store/store.db")) as db:
        assert (db.execute("SELECT name FROM agents").fetchall(), schema.version(db)) == (
            [("a",)],
            len(schema.MIGRATIONS) - 1,
        )


def test_a_file_that_is_no_store_is_named_and_left_alone():
    Path("store/store.db").write_text("something else " * 100)
    with raises("damaged", LabError) as caught:
        opened()
    assert "cannot open the store in store" in str(caught.value)
    assert Path("store/store.db").read_text().startswith("something else")
