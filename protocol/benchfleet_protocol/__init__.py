"""What coordinator, clients and agents agree on: messages, the journal, keys, the ZeroMQ link and file transfer."""

__version__ = "0.1.0"
