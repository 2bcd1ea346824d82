"""The names that a breaker's records have in a store."""

import zlib
from typing import NamedTuple
from urllib.parse import quote

from .stores.protocol import OF_HOST

SLOTS_PER_KEY = 4
LOGBOOK = "logbook:"


class Keys(NamedTuple):
    """`tail` is the breaker's name, and for a family's key a colon and its slot."""

    tail: str

    @classmethod
    def of(cls, name: str, key: str | None = None, max_keys: int = 1) -> "Keys":
        tail = quote(name, safe="", errors="backslashreplace")
        if key is not None:
            tail += f":{zlib.crc32(key.encode(errors='replace')) % (max_keys * SLOTS_PER_KEY)}"
        return cls(tail)

    @classmethod
    def named_by(cls, stored_key: str) -> "Keys":
        return cls(stored_key.removeprefix(OF_HOST).partition(":")[2])

    @property
    def family(self) -> "Keys | None":
        name, is_slot, _ = self.tail.partition(":")
        return Keys(name) if is_slot else None

    @property
    def fleet(self) -> str:
        return f"fleet:{self.tail}"

    @property
    def logbook(self) -> str:
        return f"{LOGBOOK}{self.tail}"

    def host(self, is_shadow: bool) -> str:
        """The key of a host's record. Workers in shadow mode share a separate circuit."""
        return f"{OF_HOST}{'shadow' if is_shadow else 'circuit'}:{self.tail}"

    @property
    def version_1(self) -> str:
        return f"{'family' if self.family else 'breaker'}:{self.tail}"
