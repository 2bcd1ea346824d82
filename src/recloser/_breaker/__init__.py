"""One breaker in one process. It knows no framework, client, database or store.

Clients, adapters and sharing use the names below, and may read `stats` and `reporting`. They change
a breaker only by calling its methods. A call goes like this:

    call = gate_of(breaker).admit("shop.fetch")  # This raises if the call is refused.
    try:
        result = work()
    except BaseException as error:
        call.raised(error)
        raise
    call.returned(result)
"""

from .call import Call, Clock
from .commands import follow_reset
from .controls import Controls, gate_of
from .gate import Gate
from .nesting import innermost, open_scopes
from .request import Request, serving_request
from .waits import StoreWait

__all__ = [
    "Call",
    "Clock",
    "Controls",
    "Gate",
    "Request",
    "StoreWait",
    "follow_reset",
    "gate_of",
    "innermost",
    "open_scopes",
    "serving_request",
]
