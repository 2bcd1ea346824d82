"""What the response of a guarded route says about the dependency."""

from .._breaker import Call
from .._errors.errors import breaker_error
from .._errors.outcomes import FAILURE, IGNORED, SUCCESS

OPERATION = "the view"  # A guarded route's operation is named by this and the route.


def responded(call: Call, status: int, handled: BaseException | None = None) -> None:
    """Judge a route by its status. Below 400 the verdict waits for the body's end.

    Args:
        handled: The exception that an error handler made this response of. It is judged as if it
            had got out, so that `ignore` holds under a catch-all handler too.
    """
    call.answered()
    if handled is not None and _is_the_cause(handled, status):
        call.raised(handled)
    elif status == 503 and call.saw_rejection:
        call.settle(IGNORED)
    elif status >= 400:
        call.settle(FAILURE if status >= 500 else SUCCESS)


def _is_the_cause(handled: BaseException, status: int) -> bool:
    """Whether to judge by the exception.

    An `HTTPException` is only the response in another form.
    """
    is_response = status in (getattr(handled, "status_code", None), getattr(handled, "code", None))
    return not is_response and (status >= 500 or breaker_error(handled) is not None)


def is_endless(content_type: str) -> bool:
    """Whether a probe is to end at this body's first chunk.

    An event stream ends only when its client leaves, which is ignored. A breaker whose probes
    waited for that would never close.
    """
    return content_type.lower().startswith("text/event-stream")
