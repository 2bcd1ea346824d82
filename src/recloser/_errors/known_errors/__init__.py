"""What libraries mean by their errors. It imports none of them."""

from functools import lru_cache

from .. import error_readers as read
from ..error_readers import cause_of, class_of
from .row import ANSWERED, IN_TROUBLE, NOT_ASKED, WRAPPER, Meaning, Row, codes_of
from .table import RESPONSES, TABLE, THROTTLING_403, TROUBLED_STATUSES

__all__ = [
    "ANSWERED",
    "IN_TROUBLE",
    "NOT_ASKED",
    "TROUBLED_STATUSES",
    "Meaning",
    "is_response",
    "is_throttling_403",
    "is_type_for",
    "meaning_of",
]


def meaning_of(error: BaseException) -> Meaning | None:
    """What this error says by itself, or None if that is left to its cause."""
    return _look_up(error, until_wrapper=_wraps_a_known_error(error))


def _wraps_a_known_error(error: BaseException) -> bool:
    for _ in range(2):  # SQLAlchemy wraps asyncpg's errors twice.
        wraps = any(row.meaning is WRAPPER for row in _rows_for(class_of(error)))
        if not wraps or (inner := cause_of(error)) is None:
            break
        if _look_up(error := inner) is not None:
            return True
    return False


def is_type_for(kind: type, meaning: Meaning, error: BaseException) -> bool:
    """Whether a type stands for this meaning, as `NotFound` does and `HTTPError` does not."""
    # botocore makes a class for each error in a service's model, and leaves the status out of it.
    if kind.__module__ == "botocore.errorfactory":
        return meaning is ANSWERED
    is_its_own = type(error) is kind and meaning_of(error) is meaning
    if is_its_own and _is_for_one_code(kind):
        return True
    if (of_class := _look_up(kind)) is not None:
        return of_class is meaning
    has_status = bool(codes_of(read.http_status, error))
    return is_its_own and has_status and not read.is_for_any_status(kind)


def _is_for_one_code(kind: type) -> bool:
    """psycopg2 and ldap3 have a class for each code, but the code is only on its instances."""
    is_ldap_result = ("ldap3", "LDAPOperationResult") in read.lineage(kind)
    return is_ldap_result or kind.__module__ == "psycopg2.errors"


def is_response(error: BaseException) -> bool:
    """Whether this is a web framework's way to respond, such as `HTTPException`."""
    return any(row.covers(class_of(error)) for row in RESPONSES)


def is_throttling_403(subject: object) -> bool:
    """Whether this response or error is a 403 that stands for a 429."""
    return any(map(THROTTLING_403.has, codes_of(read.status_with_retry_after, subject)))


@lru_cache(maxsize=512)
def _rows_for(kind: type) -> tuple[Row, ...]:
    return tuple(row for row in TABLE if row.covers(kind))


def _look_up(subject: object, *, until_wrapper: bool = False) -> Meaning | None:
    found: dict[object, list[str]] = {}
    for row in _rows_for(class_of(subject)):
        if row.meaning is WRAPPER:
            if until_wrapper:
                break
            continue
        if row.reader is None:
            return row.meaning
        if row.reader not in found:
            found[row.reader] = codes_of(row.reader, subject)
        if any(map(row.has, found[row.reader])):
            return row.meaning
    return None
