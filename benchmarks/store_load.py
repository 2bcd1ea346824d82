"""Measuring what is asked of a store."""

from collections import Counter
from typing import Any

import redis

from recloser._sharing.stores.redis import RedisStore
from recloser._sharing.stores.sqlite import SQLiteStore

METHODS = "poll", "read", "swap"


def count_requests(asked: Counter[str]) -> None:
    def count(kind: type, method: str) -> None:
        ask = getattr(kind, method)

        def counted(store: object, *arguments: Any) -> Any:
            asked[method] += 1 if method == "poll" else len(arguments[0])
            return ask(store, *arguments)

        setattr(kind, method, counted)

    for kind in (SQLiteStore, RedisStore):
        for method in METHODS:
            count(kind, method)


def redis_seconds(url: str) -> float | None:
    if not url.startswith("redis"):
        return None
    with redis.Redis.from_url(url) as client:
        used = client.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]
