"""The status in Prometheus's terms."""

from .._registry.registry import Survey


def expose(survey: Survey, accept: str) -> tuple[str, bytes]:
    raise NotImplementedError
