"""A store in Redis, for the processes of many hosts."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from ..._extras import needs
from ..._settings.checks import LONGEST_DURATION
from .protocol import HEARTBEAT, HOST_LIFE, IDLE_LIFE, OF_HOST, PRESENCE, Poll, Swap

with needs("redis"):
    from redis import Redis, RedisCluster
    from redis.backoff import NoBackoff
    from redis.retry import Retry

SOCKET_TIMEOUT = 1.0

STEP = 1.0  # A jump in Redis's clock is noticed if it is at least this many seconds.
# After such a jump, a worker trusts its own clock for this many seconds.
STEP_CONFIRMED_AFTER = 1.0

# The namespace's clock is Redis's clock plus `skew`, which cancels out any jumps.
_CLOCK = """
local workers, notes, clock, news, host_news, lasting = unpack(KEYS, 1, 6)
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
"""

_POLL = f"""{_CLOCK}
local worker, cursor, note = unpack(ARGV)
local seen = redis.call('ZSCORE', workers, worker)
if note ~= '' then redis.call('HSET', notes, worker, note) end
if not seen or math.abs(now - seen) >= {HEARTBEAT} then
    redis.call('ZADD', workers, string.format('%.3f', now), worker)
    for _, range in ipairs({{{{'-inf', now - {PRESENCE}}}, {{now + {PRESENCE}, '+inf'}}}}) do
        for _, gone in ipairs(redis.call('ZRANGEBYSCORE', workers, range[1], range[2])) do
            redis.call('ZREM', workers, gone)
            redis.call('HDEL', notes, gone)
        end
    end
    redis.call('EXPIRE', workers, {PRESENCE * 10:.0f})
    redis.call('EXPIRE', notes, {PRESENCE * 10:.0f})
    redis.call('EXPIRE', news, {IDLE_LIFE:.0f})
    redis.call('EXPIRE', clock, {LONGEST_DURATION})
end
return {{time, redis.call('HGET', clock, 'skew') or '0', seen and 1 or 0,
        redis.call('ZCARD', workers),
        redis.call('ZRANGEBYSCORE', news, '(' .. cursor, '+inf', 'WITHSCORES'),
        redis.call('ZRANGEBYSCORE', host_news, '(' .. cursor, '+inf', 'WITHSCORES'),
        cursor == '0' and redis.call('ZRANGE', lasting, 0, -1, 'WITHSCORES') or {{}}}}
"""

# MGET, because GET would fail for ever on a key of the wrong type.
# News expires and is trimmed, so a key's record that outlives it is also listed in `lasting`.
# A worker reads the other records by name.
_SWAP = f"""{_CLOCK}
local done = {{}}
for i = 1, #KEYS - 6 do
    local key = KEYS[i + 6]
    local digest, record, life, announced = unpack(ARGV, i * 4 - 3, i * 4)
    local old = redis.call('MGET', key)[1]
    done[i] = (old and redis.sha1hex(old) or '') == digest and 1 or 0
    if done[i] == 1 then
        redis.call('SET', key, record)
        if life ~= '' then redis.call('PEXPIRE', key, life) end
        if announced ~= '' then
            local is_own = announced:sub(1, {len(OF_HOST)}) == '{OF_HOST}'
            local heard = is_own and host_news or news
            local latest = redis.call('HGET', clock, 'serial') or 0
            local serial = string.format('%.0f', math.max(latest + 1, now * 1e6))
            redis.call('HSET', clock, 'serial', serial)
            redis.call('EXPIRE', clock, {LONGEST_DURATION})
            redis.call('ZADD', heard, serial, announced)
            redis.call('ZREMRANGEBYRANK', heard, 0, -20001)
            redis.call('EXPIRE', heard, is_own and {HOST_LIFE:.0f} or {IDLE_LIFE:.0f})
            local is_slot = announced:find('^fleet:.*:')
            if life ~= '' and tonumber(life) <= {IDLE_LIFE * 1000:.0f} or not is_slot then
                redis.call('ZREM', lasting, announced)
            else
                local left = redis.call('PTTL', lasting)
                redis.call('ZADD', lasting, serial, announced)
                if life == '' then
                    redis.call('PERSIST', lasting)
                elseif left ~= -1 and left < tonumber(life) then
                    redis.call('PEXPIRE', lasting, life)
                end
            end
        end
    end
end
return done
"""

# These map patterns in Redis's error messages to advice for the log.
HINTS = {
    "MOVED|CROSSSLOT": "this is a node of a cluster, so pass a redis.RedisCluster as the store",
    "NOPERM|no permissions|can't run this command|ACL": (
        "the user needs the ACL `~recloser:* +@read +@write +@scripting +@connection +time`"
    ),
}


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
    def __init__(self, client: Any, namespace: str, host: str, *, owned: bool) -> None:
        self._client, self._owned = client, owned
        # The braces keep a namespace in one slot of a cluster, as the scripts require.
        self._prefix = f"recloser:{{{quote(namespace, safe='')}}}:"
        self._host = f"{OF_HOST}{quote(host, safe='', errors='backslashreplace')}:"
        names = "workers", "notes", "clock", "news", f"{OF_HOST}news", "lasting"
        self._index = [self._name(each) for each in names]
        self._poll = client.register_script(_POLL)
        self._swap = client.register_script(_SWAP)
        self._clock_offset: float | None = None  # The namespace's clock is this far ahead of ours.
        self._agreed_at = 0.0

    def _name(self, key: str) -> str:
        return self._prefix + (
            key.replace(OF_HOST, self._host, 1) if key.startswith(OF_HOST) else key
        )

    def poll(self, worker: str, cursor: int, note: bytes | None = None) -> Poll:
        asked = time.monotonic()
        answer = self._poll(self._index, [worker, cursor, note or ""])
        (seconds, micros), skew, seen, workers, news, host_news, lasting = answer
        now = int(seconds) + int(micros) / 1e6
        news += host_news + lasting
        return Poll(
            now=self._corrected_time(now, float(skew), asked, is_alone=workers == 1),
            cursor=max([cursor, *(int(float(serial)) for serial in news[1::2])]),
            news=[_as_bytes(key).decode() for key in dict.fromkeys(news[::2])],
            workers=workers,
            remembered=bool(seen),
        )

    def _corrected_time(
        self, redis_time: float, skew: float, asked: float, *, is_alone: bool
    ) -> float:
        """The namespace's time, corrected for jumps in Redis's clock.

        After a jump, the first worker to poll finds all the others absent, and stores a correction.
        A worker that was itself suspended finds the others present, and accepts their time.
        """
        now, answered = redis_time + skew, time.monotonic()
        if self._clock_offset is None or asked - STEP < now - self._clock_offset < answered + STEP:
            pass
        elif is_alone:
            now = answered + self._clock_offset
            self._client.hset(self._index[2], "skew", now - redis_time)
        elif answered - self._agreed_at < STEP_CONFIRMED_AFTER:
            return answered + self._clock_offset
        if self._clock_offset is None or answered - asked < STEP / 2:
            self._clock_offset = now - answered
        self._agreed_at = answered
        return now

    def notes(self) -> list[bytes]:
        return [_as_bytes(note) for note in self._client.hvals(self._index[1])]

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        records = self._client.mget([self._name(key) for key in keys])
        return [None if record is None else _as_bytes(record) for record in records]

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        arguments: list[str | bytes] = []
        for key, old, new, life, announce in swaps:
            digest = "" if old is None else hashlib.sha1(old, usedforsecurity=False).hexdigest()
            arguments += [digest, new, f"{life * 1000:.0f}" if life else "", key * announce]
        keys = [*self._index, *(self._name(swap.key) for swap in swaps)]
        return [bool(done) for done in self._swap(keys, arguments)]

    def leave(self, worker: str) -> None:
        # Delete the note first, because other workers clean up only after listed workers.
        self._client.hdel(self._index[1], worker)
        self._client.zrem(self._index[0], worker)

    def close(self) -> None:
        if self._owned:
            self._client.close()


def _as_bytes(reply: bytes | str) -> bytes:
    """The user's own client may have `decode_responses`."""
    return reply.encode() if isinstance(reply, str) else reply
