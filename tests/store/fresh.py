"""Calls that each have a client of their own, for tests that replace the index or fill the disk between them."""

import benchfleet


def _checked(result, status):
    assert result.exit_status == status, result.to_dict()
    return result


def run(spec, values=None, status=0, **options):
    with benchfleet.connect() as client:
        return _checked(client.run(spec, values, **options), status)


def stored(id):
    with benchfleet.connect() as client:
        return client.job(id)


def jobs(notify=None):
    with benchfleet.connect(notify=notify) as client:
        return client.jobs()


def check(status=0):
    with benchfleet.connect() as client:
        return _checked(client.store_check(), status)


def backup(folder):
    with benchfleet.connect() as client:
        return client.store_backup(folder)


def gc(status=0, **options):
    with benchfleet.connect() as client:
        return _checked(client.store_gc(**options), status)


def rebuild(status=0):
    with benchfleet.connect() as client:
        return _checked(client.store_rebuild(), status)
