"""CURVE keys, and the one-line strings that carry them."""

import base64
import zlib
from dataclasses import dataclass, field

import msgpack
import zmq

from .errors import BadInput

# The prefixes of the two kinds of token.
INVITATION = "bfi_"
LOGIN = "bfl_"


def new_secret() -> str:
    return zmq.curve_keypair()[1].decode()


def public_key(secret: str) -> str:
    return zmq.curve_public(secret.encode()).decode()


@dataclass(frozen=True)
class Credential:
    """A coordinator's address and public key, with a secret key to connect by: an invitation's or one's own."""

    address: str
    server_key: str = ""  # none over ipc://
    secret: str = field(default="", repr=False)

    def token(self, prefix: str) -> str:
        """Returns the credential as one line of text, with a checksum."""
        data = msgpack.packb([self.address, self.server_key, self.secret])
        return prefix + base64.urlsafe_b64encode(data + zlib.crc32(data).to_bytes(4, "little")).decode().rstrip("=")

    @staticmethod
    def parse(token: str, prefix: str, origin: str) -> "Credential":
        """Reads a token. `origin` says where it came from, for errors."""
        token = "".join(token.split())  # mail and chat wrap long lines
        if not token.startswith(prefix):
            maker = "benchfleet invite" if prefix == INVITATION else "benchfleet login TOKEN --print"
            raise BadInput(f"{origin} does not start with {prefix}; `{maker}` makes one that does", "invalid_value")
        try:
            raw = base64.urlsafe_b64decode(token[len(prefix) :] + "===")
            if zlib.crc32(raw[:-4]) == int.from_bytes(raw[-4:], "little"):
                address, server_key, secret = map(str, msgpack.unpackb(raw[:-4]))
                if address.startswith("tcp://") and len(server_key) == len(secret) == 40:
                    return Credential(address, server_key, secret)
        except (ValueError, TypeError):
            pass
        raise BadInput(f"{origin} is cut short or mistyped; copy it again", "invalid_value")
