"""How many connections are waiting for a server to accept them."""

import os
import select
import socket
import stat
import struct
import sys
from contextlib import suppress

# A queue that exists but cannot be measured is assumed to be this long. With 1, only a standstill
# would show. With a huge number, any short queue that lasts would look backed up.
UNCOUNTED = 16

# For a listener, Linux puts the number in `tcpi_unacked` of `struct tcp_info`.
_TCP_INFO = struct.Struct("=24xI")
# For a unix socket it has to be asked through sock_diag(7). Each message has a `nlmsghdr` first.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_UDIAG_SHOW_RQLEN, _UNIX_DIAG_RQLEN, _NO_COOKIE = 0x10, 4, 2**64 - 1
# The fields are length, type and flags, then family, inode, what to show, and cookie.
_QUESTION = struct.Struct("=IHH8x B7xIIQ")
# The fields are the message's type, then the first attribute's type and value.
_ANSWER = struct.Struct("=4xH10x 16x 2xHI")


def unaccepted(listeners: list[int]) -> int:
    with suppress(OSError, ValueError):  # The sockets are closed when the server stops.
        ready = select.select(listeners, [], [], 0)[0]
        # uWSGI puts /dev/null in the place of one that is mapped to other workers.
        sockets = [each for each in ready if stat.S_ISSOCK(os.fstat(each).st_mode)]
        return sum(map(_count, sockets))
    return 0


def _count(descriptor: int) -> int:
    """Count a listener's queue. This may make it non-blocking, as gunicorn and uWSGI already do."""
    if sys.platform == "linux":
        with suppress(OSError, struct.error), socket.socket(fileno=os.dup(descriptor)) as listener:
            if listener.family == socket.AF_UNIX:
                return _count_by_inode(os.fstat(descriptor).st_ino)
            info = listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            # A sandbox may report 0 whatever the length.
            return int(_TCP_INFO.unpack(info)[0]) or UNCOUNTED
    return UNCOUNTED


def _count_by_inode(inode: int) -> int:
    header = _QUESTION.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    question = _QUESTION.pack(*header, socket.AF_UNIX, inode, _UDIAG_SHOW_RQLEN, _NO_COOKIE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.setblocking(False)  # The kernel has answered by the time that `send` returns.
        kernel.send(question)
        *kinds, count = _ANSWER.unpack(kernel.recv(_ANSWER.size))
    return int(count) if kinds == [_SOCK_DIAG_BY_FAMILY, _UNIX_DIAG_RQLEN] else UNCOUNTED
