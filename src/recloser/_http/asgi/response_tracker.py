"""What has passed between an app and its client, and so whether a refusal can still be sent."""

import inspect
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from ..._calling.watchdog import Watchdog
from ..._errors.errors import breaker_error
from .request import AsyncRequest

# Frameworks type scopes and messages each in their own way, and none accepts another's.
App = Callable[[Any, Any, Any], Awaitable[None]]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

# These can come before a response, and commit it to nothing.
PRELUDES = frozenset({"http.response.debug", "http.response.early_hint", "http.response.push"})
# An error page is a few messages, even streamed anew by middleware, and its exception follows at
# once. More messages, or more time, show that the 500 is the app's own answer.
MOST_HELD, LONGEST_HELD = 8, 0.05


class ResponseTracker(AsyncRequest):
    """One request or websocket.

    Attributes:
        collect: The server's `receive`.
        deliver: The server's `send`.
        committed: Whether it is too late to refuse.
        accepted: Whether it is a websocket that has been accepted.
        drained: Whether the request's body has been read to its end.
        held: A 500 that is kept back. A Starlette app inside another sends one for any exception
            and then raises it again, and only then is it known whether a breaker was the cause.
    """

    accepted = drained = client_left = False
    _timer: Watchdog | None = None

    def __init__(self, scope: Any, collect: Receive, deliver: Send) -> None:
        self.collect, self.deliver = collect, deliver
        self.committed = False
        self.held: list[Any] | None = None
        AsyncRequest.__init__(self, scope.get("method", "GET"), scope["path"], scope)

    @property
    def answered(self) -> bool:
        return self.committed or self.accepted

    def serving_request(self) -> "ResponseTracker | None":
        """Once its response has begun, the work that is left keeps no visitor waiting."""
        return None if self.done or self.committed or self.accepted else self

    async def receive(self) -> Any:
        message = await self.collect()
        if message["type"] == "http.request":
            self.drained = not message.get("more_body")
        elif message["type"] in ("http.disconnect", "websocket.disconnect"):
            self.client_left = True
        return message

    async def receive_again(self) -> Any:
        """`receive` for a second reader, who would wait for ever for a body that is gone."""
        if self.drained and not self.client_left:
            self.drained = False
            return {"type": "http.request", "body": b"", "more_body": False}
        return await self.collect()

    def send(self, message: Any) -> Awaitable[None]:
        # Not a coroutine: one for each message would be a fifth of what the middleware costs.
        if not self.committed or self.held is not None:
            if self.held is not None or message.get("status", 500) == 500:
                # This is anything but the start of a normal response.
                return self._send_or_hold(message)
            self.committed = True
        deliver = self.deliver
        return deliver(message)

    async def _send_or_hold(self, message: Any) -> None:
        if self.held is not None:
            self.held.append(message)
            if len(self.held) > MOST_HELD:
                await self.release()
        elif "status" in message and self._suspects_a_breaker():
            self.held, self._timer = [message], Watchdog(LONGEST_HELD, self._send_held)
        else:
            if message["type"] in ("websocket.accept", "websocket.send"):
                self.accepted = True
            elif message["type"] not in PRELUDES:
                self.committed = True
            await self.deliver(message)

    def _suspects_a_breaker(self) -> bool:
        # Across a `BaseHTTPMiddleware` the exception in flight is another task's.
        return self.saw_rejection or self.saw_timeout or bool(breaker_error(sys.exception()))

    def drop_held(self) -> None:
        if self._timer is not None and not self.committed:
            self._timer.call_off()
            self.held = self._timer = None

    async def release(self) -> None:
        """Send what was held."""
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.call_off()
            await timer.wait()
            await self._send_held()

    async def _send_held(self) -> None:
        while self.held:
            self.committed = True
            await self.deliver(self.held.pop(0))
        self.held = None


def mark_send_as_async() -> None:
    """Mark `send` as async, or asgiref warns. Doing so at import would load asyncio and `ssl`."""
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(ResponseTracker.send)
    else:
        from asyncio import coroutines

        vars(ResponseTracker.send)["_is_coroutine"] = vars(coroutines)["_is_coroutine"]
