"""Fills a store with many finished jobs, by copying the rows of one that it has."""

import contextlib
import json

from benchfleet.store.database import Store


def copy_job(home, job, count):
    """Adds jobs called `detector-N`, each with one run and the tag `commit=cNe`. Nothing may be serving the home."""
    with contextlib.closing(Store(home)) as store, store.transaction():
        for number in range(count):
            values = {"job": job, "id": f"{number:016x}"[::-1], "name": f"detector-{number}"}
            values["tags"] = json.dumps({"commit": f"c{number}e"})
            for statement in (
                """INSERT INTO jobs (id, name, tags, owner, created, spec, priority, health_check, attached)
                   SELECT :id, :name, :tags, owner, created, spec, 0, 0, 1 FROM jobs WHERE id = :job""",
                "INSERT INTO points SELECT :id, number, point FROM points WHERE job = :job",
                """INSERT INTO runs (id, job, point, pool, repeat, device, state, ended)
                   SELECT 'f' || :id, :id, 0, 0, 0, device, state, ended FROM runs WHERE job = :job LIMIT 1""",
            ):
                store.db.execute(statement, values)
