"""The page that a browser gets from the status route."""

from collections.abc import Mapping

from ..replies import Reply, reply


def page(status: int, headers: Mapping[str, str]) -> Reply:
    return reply(status, "text/html; charset=utf-8", b"<!doctype html>", headers)
