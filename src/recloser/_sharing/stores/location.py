"""Turning the user's `store` setting into a store."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from ..._threads import servers
from .protocol import Store

_FORMS = "memory://, sqlite:///path, redis://, rediss://, unix:// or a redis-py client"


@dataclass(frozen=True)
class Location:
    """Where to share.

    Attributes:
        open: Gives this process's store for a namespace and a host.
        hints: Maps patterns in an error's text to advice for the log.
        private: Whether the store is the default file, which only one server's workers use.
    """

    kind: str
    scope: str
    open: Callable[[str, str], Store] = field(repr=False)
    private: bool = False
    secrets: tuple[str, ...] = field(default=(), repr=False)
    hints: Mapping[str, str] = field(default_factory=dict, repr=False)

    def explain(self, error: Exception) -> str:
        """The class of an error of the store, and what it means if that is known."""
        text = self.quote(error)
        meant = [hint for pattern, hint in self.hints.items() if re.search(pattern, text, re.I)]
        return "; ".join([type(error).__name__, *meant])

    def quote(self, error: Exception) -> str:
        """The error's class and text, with the store's password masked."""
        text = f"{type(error).__name__}: {error}"
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text


def _open_nothing(_namespace: str, _host: str) -> Store:
    raise LookupError("there is no store")


MEMORY = Location("memory", "process", _open_nothing)


def locate(store: object) -> Location:
    """Check a `store` value. No error repeats it, because it may hold a password."""
    if store is None or (isinstance(store, str) and not store.strip()):
        return Location("sqlite", "host", _open_servers_file, private=True)
    if not isinstance(store, str):
        return _redis_client(store)
    scheme, separator, rest = store.strip().partition("://")
    scheme = scheme.lower()
    if scheme == "memory" and not rest:
        return MEMORY
    if separator and scheme == "sqlite":
        path = Path(sqlite_path(unquote(rest))).absolute()
        return Location("sqlite", "host", partial(_open_file, lambda: path))
    if separator and scheme in ("redis", "rediss", "unix"):
        return _redis_url(f"{scheme}://{rest}")
    named = f", not {scheme}://" if separator and re.fullmatch(r"[a-z+]{1,20}", scheme) else ""
    raise ValueError(f"store takes {_FORMS}{named}")


def sqlite_path(rest: str) -> str:
    if not rest.strip("/") or ":memory:" in rest:
        raise ValueError("store needs a file after sqlite://, as in sqlite:///run/shop/breakers.db")
    # As SQLAlchemy's users write them, sqlite:///breakers.db and sqlite:///./x/y.db are relative.
    # The slash before a drive's letter is no part of the path either.
    if re.fullmatch(r"/([^/]+|\.\.?/.*|[A-Za-z]:/.*)", rest):
        rest = rest[1:]
    return re.sub("^/+", "/", rest)


def _open_file(find: Callable[[], Path], namespace: str, _host: str) -> Store:
    from .sqlite import SQLiteStore

    return SQLiteStore(find, namespace)


def _open_servers_file(namespace: str, host: str) -> Store:
    return _open_file(partial(servers.file_of, servers.master_pid() or 0), namespace, host)


def _redis_url(url: str) -> Location:
    from . import redis

    def is_valid(url: str) -> bool:
        try:
            parts = urlsplit(url)
            redis.connect(url).connection_pool.make_connection()
        except Exception:
            return False
        return parts.scheme == "unix" or "@" not in parts.path + parts.fragment

    if not is_valid(url):
        base, _, query = url.partition("?")
        # If the query has an @, the "?" is part of the password, so none of it may be quoted.
        for option in query.split("&") if "@" not in query and is_valid(base) else ():
            if not is_valid(f"{base}?{option}"):
                raise ValueError(
                    f"store has a Redis URL with a bad option, {option.partition('=')[0]!r}"
                )
        raise ValueError(
            "store is not a valid Redis URL; the form is redis://user:password@host:6379/0, "
            "with any @ / # ? or % in the password percent-encoded"
        )
    parts = urlsplit(url)
    written = parts.password or ""
    secrets = (written, unquote(written), *parse_qs(parts.query).get("password", ()))
    return Location(
        "redis",
        "fleet",
        lambda namespace, host: redis.RedisStore(redis.connect(url), namespace, host, owned=True),
        hints=redis.HINTS,
        secrets=tuple(filter(None, secrets)),
    )


def _redis_client(client: object) -> Location:
    if any(kind.__module__.partition(".")[0] == "redis" for kind in type(client).__mro__):
        from . import redis

        if redis.is_client(client):
            password = client.get_connection_kwargs().get("password")  # type: ignore[attr-defined]
            return Location(
                "redis",
                "fleet",
                partial(redis.RedisStore, client, owned=False),
                hints=redis.HINTS,
                secrets=(password,) if password and isinstance(password, str) else (),
            )
    raise TypeError(
        f"store takes {_FORMS} (a blocking one, even in an async app), "
        f"not {type(client).__module__}.{type(client).__qualname__}"
    )
