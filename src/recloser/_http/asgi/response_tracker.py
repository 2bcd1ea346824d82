"""What has passed between an app and its client, and so whether a refusal can still be sent."""

import inspect
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from ..._core.errors import breaker_error
from ..._core.nesting import Enclosure

# Frameworks type scopes and messages each in their own way, and none accepts another's.
App = Callable[[Any, Any, Any], Awaitable[None]]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

# These can come before a response, and commit it to nothing.
PRELUDES = frozenset({"http.response.debug", "http.response.early_hint", "http.response.push"})
# An error page is a few messages, even streamed anew by middleware. More is the app's own stream.
MOST_HELD = 8


class Relay:
    """One HTTP request. It has no constructor for every request to pay for: its maker fills it.

    Attributes:
        collect: The server's `receive`.
        deliver: The server's `send`.
        accepted: Whether it is a websocket that has been accepted.
        drained: Whether the request's body has been read to its end.
    """

    collect: Receive
    deliver: Send
    accepted = drained = client_left = False
    _last: Any = None

    @property
    def has_begun(self) -> bool:
        return self._last is not None and self._last["type"] not in PRELUDES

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
        self._last = message
        deliver = self.deliver
        return deliver(message)


class ResponseTracker(Relay, Enclosure):
    """A request that takes more care: a websocket, a guarded route, or one that may reach a mount.

    Attributes:
        committed: Whether it is too late to refuse.
        held: A 500 that is kept back. A mounted Starlette app sends one for any exception and
            then raises it again, and only then is it known whether a breaker was the cause.
    """

    committed = False
    held: list[Any] | None = None

    @property
    def answered(self) -> bool:
        return self.committed or self.accepted

    def send(self, message: Any) -> Awaitable[None]:
        if not self.committed:
            if message.get("status", 500) == 500:  # anything but the start of a usual response
                return self._send_with_care(message)
            self.committed = True
        deliver = self.deliver
        return deliver(message)

    async def _send_with_care(self, message: Any) -> None:
        kind = message["type"]
        if self.held or ("status" in message and self._suspects_a_breaker()):
            self.held = [*(self.held or ()), message]
            if len(self.held) > MOST_HELD:
                await self.release()
            return
        if kind in ("websocket.accept", "websocket.send"):
            self.accepted = True
        elif kind not in PRELUDES:
            self.committed = True
        await self.deliver(message)

    def _suspects_a_breaker(self) -> bool:
        # Across a `BaseHTTPMiddleware` the exception in flight is another task's.
        return self.saw_rejection or self.saw_timeout or bool(breaker_error(sys.exception()))

    async def release(self) -> None:
        """Send what was held."""
        held, self.held = self.held, None
        for message in held or ():
            self.committed = True
            await self.deliver(message)


def mark_send_as_async() -> None:
    """Or asgiref warns when it is given `send`. Not at import, since asyncio loads `ssl`."""
    for send in (Relay.send, ResponseTracker.send):
        if sys.version_info >= (3, 12):
            inspect.markcoroutinefunction(send)
        else:
            from asyncio import coroutines

            vars(send)["_is_coroutine"] = vars(coroutines)["_is_coroutine"]
