"""Run a shop and its recommendations service on real servers, and work them from outside."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

from harness.servers import HOST, Server, serve
from harness.traffic import Stream

HOME, PRODUCT = "/", "/products/kettle"
THREADS = 12
# A proxy in the user's environment could not reach these servers.
NO_PROXY = {"no_proxy": HOST, "NO_PROXY": HOST}


@dataclass
class Stage:
    shop: Server
    service: Server
    client: httpx.Client
    _told: list[dict[str, str]] = field(default_factory=list)

    def visitors(self, *, home: float, product: float) -> tuple[Stream, Stream]:
        """So many a second to each page."""
        return Stream(self.shop.port, HOME, home), Stream(self.shop.port, PRODUCT, product)

    def break_service(self) -> None:
        self.client.post(f"{self.service.url}/break").raise_for_status()

    def mend_service(self) -> None:
        self.client.post(f"{self.service.url}/mend").raise_for_status()

    def calls_while_broken(self) -> int:
        return self._read(f"{self.service.url}/health")["calls_while_broken"]

    def news(self) -> list[str]:
        """The breaker's changes of state since the last time of asking."""
        changes = self._read(f"{self.shop.url}/_breakers/recommendations?detail")["changes"]
        new, self._told = [change for change in changes if change not in self._told], changes
        return [f"The breaker is {change['state'].upper()}: {change['cause']}" for change in new]

    def _read(self, url: str) -> Any:
        return self.client.get(url).raise_for_status().json()


@contextmanager
def stage(
    kind: str = "gunicorn",
    app: str = "examples.shop:app",
    *,
    workers: int = 1,
    arguments: Sequence[str] = ("--threads", str(THREADS)),
    env: Mapping[str, str] | None = None,
    port: int | None = None,
) -> Iterator[Stage]:
    """Start both servers, and wait until a product page has come back."""
    with serve("uvicorn", "examples.recommendations:app") as service:
        env = {"RECOMMENDATIONS_URL": service.url, **NO_PROXY, **(env or {})}
        with (
            serve(kind, app, workers=workers, arguments=arguments, env=env, port=port) as shop,
            httpx.Client(trust_env=False, timeout=30, follow_redirects=True) as client,
        ):
            try:
                client.get(shop.url + PRODUCT).raise_for_status()
            except httpx.HTTPError as error:
                raise RuntimeError(f"the shop did not start:\n{shop.log}") from error
            yield Stage(shop, service, client)
