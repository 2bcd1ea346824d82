"""A store in Redis, for the processes of many hosts."""

import hashlib
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from ..._extras import needs
from .protocol import HEARTBEAT, IDLE_LIFE, PRESENCE, Poll, Swap

with needs("redis"):
    from redis import Redis, RedisCluster
    from redis.backoff import NoBackoff
    from redis.retry import Retry

SOCKET_TIMEOUT = 1.0

_CLOCK = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local workers, news = KEYS[1], KEYS[2]
"""

_POLL = f"""{_CLOCK}
local seen = redis.call('ZSCORE', workers, ARGV[1])
if not seen or math.abs(now - seen) >= {HEARTBEAT} then
    redis.call('ZADD', workers, string.format('%.3f', now), ARGV[1])
    redis.call('ZREMRANGEBYSCORE', workers, '-inf', now - {PRESENCE})
    redis.call('ZREMRANGEBYSCORE', workers, now + {PRESENCE}, '+inf')
    redis.call('EXPIRE', workers, {PRESENCE * 10:.0f})
    redis.call('EXPIRE', news, {IDLE_LIFE:.0f})
end
return {{time, seen and 1 or 0, redis.call('ZCARD', workers),
        redis.call('ZRANGEBYSCORE', news, '(' .. ARGV[2], '+inf', 'WITHSCORES')}}
"""

# MGET, because GET would fail for ever on a key of the wrong type.
_SWAP = f"""{_CLOCK}
local done = {{}}
for i = 3, #KEYS do
    local digest, record, life, announced = unpack(ARGV, i * 4 - 11, i * 4 - 8)
    local old = redis.call('MGET', KEYS[i])[1]
    done[i - 2] = (old and redis.sha1hex(old) or '') == digest and 1 or 0
    if done[i - 2] == 1 then
        redis.call('SET', KEYS[i], record)
        if life ~= '' then redis.call('PEXPIRE', KEYS[i], life) end
        if announced ~= '' then
            local latest = redis.call('ZRANGE', news, -1, -1, 'WITHSCORES')[2] or 0
            local serial = string.format('%.0f', math.max(latest + 1, now * 1e6))
            redis.call('ZADD', news, serial, announced)
            redis.call('ZREMRANGEBYRANK', news, 0, -20001)
            redis.call('EXPIRE', news, {IDLE_LIFE:.0f})
        end
    end
end
return done
"""


def is_client(client: object) -> bool:
    return isinstance(client, Redis | RedisCluster)


def connect(url: str) -> Redis:
    """A client that gives up quickly. With redis-py's defaults a frozen server takes a minute."""
    client: Redis = Redis.from_url(
        url,
        socket_timeout=SOCKET_TIMEOUT,
        socket_connect_timeout=SOCKET_TIMEOUT,
        retry=Retry(NoBackoff(), 0),
    )
    return client


class RedisStore:
    def __init__(self, client: Any, namespace: str, *, owned: bool) -> None:
        self._client, self._owned = client, owned
        # The braces keep a namespace in one slot of a cluster, as the scripts require.
        self._prefix = f"recloser:{{{quote(namespace, safe='')}}}:"
        self._index = [self._prefix + "workers", self._prefix + "news"]
        self._poll = client.register_script(_POLL)
        self._swap = client.register_script(_SWAP)

    def poll(self, worker: str, cursor: int) -> Poll:
        (seconds, micros), seen, workers, news = self._poll(self._index, [worker, cursor])
        return Poll(
            now=int(seconds) + int(micros) / 1e6,
            cursor=int(float(news[-1])) if news else cursor,
            news=[_as_bytes(key).decode() for key in news[::2]],
            workers=workers,
            remembered=bool(seen),
        )

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        records = self._client.mget([self._prefix + key for key in keys])
        return [None if record is None else _as_bytes(record) for record in records]

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        arguments: list[str | bytes] = []
        for key, old, new, life, announce in swaps:
            digest = "" if old is None else hashlib.sha1(old, usedforsecurity=False).hexdigest()
            arguments += [digest, new, f"{life * 1000:.0f}" if life else "", key * announce]
        keys = [*self._index, *(self._prefix + swap.key for swap in swaps)]
        return [bool(done) for done in self._swap(keys, arguments)]

    def leave(self, worker: str) -> None:
        self._client.zrem(self._index[0], worker)

    def close(self) -> None:
        if self._owned:
            self._client.close()


def _as_bytes(reply: bytes | str) -> bytes:
    """The user's own client may have `decode_responses`."""
    return reply.encode() if isinstance(reply, str) else reply
