"""The audit log: who did what, and when. An entry is written in the transaction of its act, and never deleted."""

import time

from benchfleet_protocol.requests import ListAudit
from benchfleet_protocol.util.units import timestamp

from ..results.fleet import AuditEntry
from .database import Store


def record(store: Store, by: str, action: str, subject: str, detail: str = "") -> None:
    """Adds an entry. `action` is the command's name. The caller commits."""
    insert = "INSERT INTO audit (at, by, action, subject, detail) VALUES (?, ?, ?, ?, ?)"
    store.rows(insert, time.time(), by, action, subject, detail)


def newest(store: Store, wanted: ListAudit) -> list[AuditEntry]:
    is_start_of_id = "length(:subject) >= 8 AND NOT subject GLOB '*[^0-9a-f]*' AND instr(subject, :subject) = 1"
    terms = {
        "by = :by": wanted.by,
        "action GLOB :action": wanted.action,
        f"(subject = :subject OR subject GLOB :subject OR {is_start_of_id})": wanted.subject,
        "at >= :since": wanted.since,
        "at < :until": wanted.until,
    }
    where = " AND ".join(term for term, value in terms.items() if value is not None) or "1"
    rows = store.db.execute(f"SELECT * FROM audit WHERE {where} ORDER BY number DESC LIMIT :limit", vars(wanted))
    return [AuditEntry(timestamp(row["at"]), row["by"], row["action"], row["subject"], row["detail"]) for row in rows]
