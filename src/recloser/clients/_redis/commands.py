"""Works out from a Redis command's words whether it only reads, and how long it may block."""

import math
from collections.abc import Sequence
from contextlib import suppress

_READS = """
    BITCOUNT BITFIELD_RO BITPOS DBSIZE DUMP ECHO EVAL_RO EVALSHA_RO EXISTS EXPIRETIME FCALL_RO
    GEODIST GEOHASH GEOPOS GEOSEARCH GET GETBIT GETRANGE HEXISTS HGET HGETALL HKEYS HLEN HMGET
    HRANDFIELD HSCAN HSTRLEN HTTL HVALS INFO JSON.GET JSON.MGET KEYS LINDEX LLEN LPOS LRANGE MGET
    PEXPIRETIME PFCOUNT PING PTTL RANDOMKEY SCAN SCARD SDIFF SINTER SINTERCARD SISMEMBER SMEMBERS
    SMISMEMBER SORT_RO SRANDMEMBER SSCAN STRLEN SUNION TIME TTL TYPE XLEN XPENDING XRANGE XREAD
    XREVRANGE ZCARD ZCOUNT ZDIFF ZINTER ZLEXCOUNT ZMSCORE ZRANDMEMBER ZRANGE ZRANGEBYLEX
    ZRANGEBYSCORE ZRANK ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE ZREVRANK ZSCAN ZSCORE ZUNION
"""
READS = frozenset(_READS.split())

# These give the index of each blocking command's timeout, and the length of its unit in seconds.
_TIMEOUTS = {
    **dict.fromkeys(("BLPOP", "BRPOP", "BRPOPLPUSH", "BLMOVE", "BZPOPMIN", "BZPOPMAX"), (-1, 1.0)),
    **dict.fromkeys(("BLMPOP", "BZMPOP"), (1, 1.0)),
    **dict.fromkeys(("WAIT", "WAITAOF"), (-1, 0.001)),
}
_OPTIONS_BEGIN = {"XREAD": 1, "XREADGROUP": 4}  # XREADGROUP first names a group and a consumer.
_LONGEST_TIMEOUT = 2e6  # On some platforms a socket cannot take a timeout of many more seconds.


def word(argument: object) -> str:
    return (argument.decode("latin-1") if isinstance(argument, bytes) else str(argument)).upper()


def name_of(command: Sequence[object]) -> str:
    """Return the command's first word. redis-py also accepts a whole command as one string."""
    words = word(command[0]).split() if command else []
    return words[0] if words else "command"


def is_read(command: Sequence[object]) -> bool:
    """Whether it is known to change no data. Not all such commands may be repeated."""
    return (name := name_of(command)) in READS or name in ("OBJECT", "WATCH", "UNWATCH")


def blocking_time_of(command: Sequence[object]) -> float:
    """Return the seconds for which the server may hold this command on purpose."""
    place, unit = _TIMEOUTS.get(name := word(command[0]), (0, 0.001))
    if name in _OPTIONS_BEGIN:
        for index in range(_OPTIONS_BEGIN[name], len(command)):
            if (option := word(command[index])) in ("BLOCK", "STREAMS"):
                place = index + 1 if option == "BLOCK" else 0
                break
    if place:
        with suppress(ValueError, IndexError):  # The server will reject a malformed command.
            if (seconds := float(word(command[place])) * unit) >= 0:
                return seconds if 0 < seconds < _LONGEST_TIMEOUT else math.inf
    return 0.0
