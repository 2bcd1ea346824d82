"""Where libraries keep the facts about an error. What the facts mean is in `known_errors`.

A reader yields the codes that it finds, and may raise where there are none. It is also given
classes, some of which have a code of their own. Its docstring begins with its name in the docs.
"""

import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Any

Codes = Iterator[object]

PEP_249 = "PEP 249"
_PEP_249_KINDS = {"DataError", "IntegrityError", "OperationalError", "ProgrammingError"}
_GENERAL_NAME = re.compile(r"(HTTP|API|Status|Response)(Error|Exception)$", re.IGNORECASE)
_STATUS_PARAMETER = re.compile(r"status|resp|^code$")


@lru_cache(maxsize=512)
def lineage(kind: type) -> frozenset[tuple[str, str]]:
    """The library and name of a class and its bases.

    A SQL driver's classes also match `PEP_249`.
    """
    names = {(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__}
    if any(map(_is_pep_249_base, kind.__mro__)):
        names |= {(PEP_249, name) for _library, name in names}
    return frozenset(names)


def _is_pep_249_base(kind: type) -> bool:
    """Recognise a driver's base class by its subclasses, since apps use the same names too."""
    children: list[type] = kind.__subclasses__() if kind.__name__ == "DatabaseError" else []
    return _PEP_249_KINDS.issubset(child.__name__ for child in children)


def class_of(subject: object) -> type:
    """The subject's class, or the subject if it is a class. For caching, it must be hashable."""
    kind = subject if isinstance(subject, type) else type(subject)
    return next(base for base in kind.__mro__ if isinstance(base, Hashable))


def _is(error: Any, library: str, name: str) -> bool:
    return (library, name) in lineage(class_of(error))


def cause_of(error: BaseException) -> BaseException | None:
    """`__cause__`, or the driver's error that an ORM keeps in `orig`, which survives pickling."""
    if error.__cause__ is None and (
        _is(error, "sqlalchemy", "StatementError") or _is(error, "peewee", "PeeweeException")
    ):
        return orig if isinstance(orig := vars(error).get("orig"), BaseException) else None
    return error.__cause__


def http_status(error: Any) -> Codes:
    """HTTP status, of the error or of the response that it holds."""
    for status in _statuses(error):
        if isinstance(status, int) and 100 <= status <= 599:
            yield int(status)
            return


def _statuses(error: Any) -> Codes:
    if _is(error, "elasticsearch", "BulkIndexError"):  # Take the worst status among the items.
        yield max(result["status"] for item in error.errors for result in item.values())
    if _is(error, "xmlrpc", "ProtocolError"):
        yield error.errcode
    for place in (None, "response", "last_response"):
        holder = getattr(error, place, None) if place else error
        if isinstance(holder, dict):  # botocore
            yield holder["ResponseMetadata"]["HTTPStatusCode"]
        elif holder is not None:
            for name in ("status_code", "status", "http_status"):
                yield getattr(holder, name, None)
            # Werkzeug's and Google's `code`, but not a database driver's, which may be 404 too.
            code = getattr(holder, "code", None)
            if isinstance(code, int) and (isinstance(code, HTTPStatus) or _is_about_http(holder)):
                yield code


def _is_about_http(holder: Any) -> bool:
    return any("HTTP" in name for _library, name in lineage(class_of(holder)))


def status_with_retry_after(error: Any) -> Codes:
    """HTTP status with `Retry-After`."""
    if retry_after_header(error) is not None:
        yield from http_status(error)


def retry_after_header(carrier: object) -> str | None:
    """The `Retry-After` of a response, or of an error or the response that it holds."""
    for place in (None, "response", "meta"):  # Elasticsearch keeps them in `meta`.
        with suppress(Exception):  # The attributes may be missing, or be properties that raise.
            headers = _headers_of(getattr(carrier, place, None) if place else carrier)
            for name, value in headers.items():
                if name.lower() == "retry-after":
                    return str(value)
    return None


def _headers_of(holder: Any) -> Any:
    if isinstance(holder, dict):  # botocore
        return holder["ResponseMetadata"]["HTTPHeaders"]
    if hasattr(holder, "get_headers"):  # Werkzeug builds the header from `retry_after`.
        return dict(holder.get_headers())
    return getattr(holder, "headers", None) or {}


def is_for_any_status(kind: type) -> bool:
    """Whether a class is its library's general one, and not one that is picked by the status.

    It is general if no base class takes a status or a response but it does, or if it has a general
    name.
    """
    given_one = [base for base in kind.__mro__ if _is_given_a_status(base)]
    return given_one == [kind] or bool(_GENERAL_NAME.search(kind.__name__))


def _is_given_a_status(kind: type) -> bool:
    if (code := getattr(vars(kind).get("__init__"), "__code__", None)) is None:
        return False
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return any(map(_STATUS_PARAMETER.search, parameters))


def cause(error: Any) -> Codes:
    """Cause, by the names of its class and bases."""
    return (name for _library, name in lineage(class_of(error.__cause__)))


def message(error: Any) -> Codes:
    """Message, for where a library gives two meanings one class and no code."""
    yield error.args[0]


def text(error: Any) -> Codes:
    """Text, for where the server's own words are not the first argument."""
    yield str(error)


def stripe_code(error: Any) -> Codes:
    """Code, which a `RateLimitError` has only in the response's body."""
    yield error.code or error.json_body["error"]["code"]


def sqlstate(error: Any) -> Codes:
    """SQLSTATE, unless it says nothing: drivers give their own errors 00, HY and IM too."""
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    if _is(error, "pg8000", "DatabaseError"):
        state = error.args[0]["C"]
    if isinstance(state, str) and len(state) == 5 and not state.startswith(("00", "HY", "IM")):
        yield state


def postgres_severity(error: Any) -> Codes:
    """PostgreSQL's severity, in English whatever the server's language."""
    yield getattr(error, "severity_en", None) or error.diag.severity_nonlocalized


def encoding_reason(error: Any) -> Codes:
    """Reason."""
    yield error.reason


def mysql_number(error: Any) -> Codes:
    """Error number."""
    yield error.args[0]


def mysql_sender(error: Any) -> Codes:
    """Sender, by the error's number. The 2000s and 5000s are the client libraries' own."""
    thousands = error.args[0] // 1000
    if thousands > 0 and thousands not in (2, 5):  # Numbers below 1000 are the operating system's.
        yield "server"


def clickhouse_code(error: Any) -> Codes:
    """Code. The PEP 249 layer of clickhouse-driver holds the error that has it."""
    yield error.code if hasattr(error, "code") else error.args[0].code


def sqlite_code(error: Any) -> Codes:
    """Result code."""
    yield error.sqlite_errorname


def redis_code(error: Any) -> Codes:
    """Code, which is the reply's first word. A pipeline puts words of its own before that."""
    reply = error.args[0].rpartition("of pipeline caused error: ")[2]
    yield getattr(error, "status_code", None) or reply.lstrip("('\"").partition(" ")[0]


def mongo_code(error: Any) -> Codes:
    """Code, of the error and of each part of a bulk write."""
    details = error.details or {}
    # A bulk write that was cut short has an "error" here, and then its own code is a dummy.
    if details.get("error") is None:
        yield error.code
        for part in ("writeErrors", "writeConcernErrors"):
            yield from (each.get("code") for each in details.get(part) or ())


def neo4j_code(error: Any) -> Codes:
    """Code."""
    yield error.code


def kafka_code(error: Any) -> Codes:
    """Code, as the protocol numbers it."""
    yield error.errno if hasattr(error, "errno") else error.args[0].code()


def amqp_code(error: Any) -> Codes:
    """Reply code."""
    yield getattr(error, "reply_code", None) or error.code


def ldap_result(error: Any) -> Codes:
    """Result, which a failed `auto_bind` has only at the end of its message."""
    name = getattr(error, "description", None) or error.args[0].partition(" - ")[2]
    if name.isalpha():  # Anything else is a sentence about the socket.
        yield name


def xmlrpc_code(error: Any) -> Codes:
    """Fault code."""
    yield error.faultCode


def xmlrpc_string(error: Any) -> Codes:
    """Fault string."""
    yield error.faultString


def soap_code(error: Any) -> Codes:
    """Fault code, which is `Client` for `soap:Client.BadId`."""
    yield error.code.strip().rpartition(":")[2].partition(".")[0]


def slack_code(error: Any) -> Codes:
    """Code."""
    yield error.response.data["error"]


def grpc_code(error: Any) -> Codes:
    """Code."""
    yield error.code().name


def grpc_details(error: Any) -> Codes:
    """Details, which is all that tells the client's own errors from the server's."""
    yield error.details()


def llm_code(error: Any) -> Codes:
    """Type or code, which is all that an error inside a stream has."""
    body = error.body.get("error") or error.body
    yield from (body.get("type"), body.get("code"))


def aws_code(error: Any) -> Codes:
    """Code, also as `Operation:Code`, and the reasons why a transaction was cancelled."""
    response = error.last_response if _is(error, "botocore", "WaiterError") else error.response
    yield (name := response["Error"]["Code"])
    yield f"{error.operation_name}:{name}"
    yield from (reason.get("Code") for reason in response.get("CancellationReasons", ()))


def aws_code_in_message(error: Any) -> Codes:
    """Code, which only its message has."""
    yield error.args[0].rpartition("An error occurred (")[2].partition(")")[0]


def smtp_code(error: Any) -> Codes:
    """Reply code, of the command or for each recipient."""
    yield getattr(error, "smtp_code", None)
    yield from (number for number, _text in error.recipients.values())


def psycopg_pool_state(error: Any) -> Codes:
    """Pool.

    The error is the same for a busy pool and a dead server, so this asks the pool that raised it.
    """
    step = error.__traceback__
    while step is not None:
        frame, step = step.tb_frame, step.tb_next
        if not frame.f_globals["__name__"].startswith("psycopg_pool."):
            continue
        if frame.f_code.co_name == "wait":  # The pool is waiting for its first connections.
            yield "unable to connect"
        elif frame.f_code.co_name == "getconn":
            # Only an attempt that has failed is put off until later.
            later = [task.action for task in list(frame.f_locals["self"]._sched._queue)]
            if any(_is(getattr(f, "__self__", f), "psycopg_pool", "AddConnection") for f in later):
                yield "unable to connect"
            return
