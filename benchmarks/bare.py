"""The least that could do a coordinator's jobs, over the same CURVE sockets. Each prints its port, and serves.

python bare.py heartbeats|runs|file SECRET
"""

import hashlib
import os
import sqlite3
import sys
from collections.abc import Callable

import msgpack
import zmq

Answer = Callable[[bytes], bytes]


def heartbeats() -> Answer:
    def answer(data: bytes) -> bytes:
        status = msgpack.unpackb(data)
        orders = {"life": status["life"], "seen": status["seq"], "start": [], "stop": [], "heartbeat_s": 11.0}
        return msgpack.packb({"v": 1, "type": "Orders", "ref": 0, **orders})

    return answer


def runs() -> Answer:
    """One commit for the lease and one for the result."""
    index = sqlite3.connect("bare.db", isolation_level=None)
    index.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE IF NOT EXISTS runs (journal)"
    )

    def answer(data: bytes) -> bytes:
        row = index.execute("INSERT INTO runs VALUES (NULL)").lastrowid
        index.execute("UPDATE runs SET journal = ? WHERE rowid = ?", (data, row))
        return b""

    return answer


def file() -> Answer:
    """An empty message ends a file."""
    digest, descriptor = hashlib.sha256(), os.open("bare.bin", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def answer(data: bytes) -> bytes:
        digest.update(data)
        os.write(descriptor, data) if data else os.fsync(descriptor)
        return b""

    return answer


def main(job: str, secret: str) -> None:
    answer, router = {each.__name__: each for each in (heartbeats, runs, file)}[job](), zmq.Context().socket(zmq.ROUTER)
    router.curve_secretkey, router.curve_server, router.backlog = secret.encode(), True, 4096
    print(router.bind_to_random_port("tcp://127.0.0.1"), flush=True)
    while True:
        peer, data = router.recv_multipart(copy=False)
        router.send_multipart([peer, answer(data.buffer)])


if __name__ == "__main__":
    main(*sys.argv[1:])
