"""What libraries mean by their errors. It imports none of them.

To teach Recloser an error, add a row to `TABLE`, and the same row to docs/errors.md.
"""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache

from . import error_readers as read
from .error_readers import PEP_249, Codes, cause_of, class_of, lineage


class Meaning(Enum):
    ANSWERED = "answered"
    NOT_ASKED = "not asked"
    IN_TROUBLE = "in trouble"


ANSWERED, NOT_ASKED, IN_TROUBLE = Meaning
# No meaning of its own if the error inside is known. If that is not, the later rows apply.
WRAPPER = None


class Row:
    """One kind of error. Each text is a list with commas.

    Args:
        libraries: The top-level modules that define the classes. Empty for any error at all.
        classes: Their names. Subclasses match too.
        reader: Finds the error's codes, if its class is not enough.
        codes: One of these must be among them. A last `*` stands for any ending, and with a first
            one too, the text may be anywhere.
    """

    def __init__(
        self,
        meaning: Meaning | None,
        libraries: str,
        classes: str,
        reader: Callable[[object], Codes] | None = None,
        codes: str = "",
    ) -> None:
        self.meaning, self.reader = meaning, reader
        self.libraries, self.classes, self.codes = map(_split, (libraries, classes, codes))
        self._prefixes = tuple(code[:-1] for code in self.codes if code.endswith("*"))
        self._parts = tuple(prefix[1:] for prefix in self._prefixes if prefix.startswith("*"))

    def covers(self, kind: type) -> bool:
        return not self.libraries or any(
            library in self.libraries and name in self.classes for library, name in lineage(kind)
        )

    def has(self, code: str) -> bool:
        if self._parts and any(part in code for part in self._parts):
            return True
        return code in self.codes or code.startswith(self._prefixes)


def _split(text: str) -> tuple[str, ...]:
    return tuple(text.split(", ")) if text else ()


_HTTPX = "httpx, httpx2"
_MYSQL = "pymysql, MySQLdb, mysql"
_REDIS = "redis, valkey"

# A 4xx is an answer, unless it says that the dependency is slow or swamped.
TROUBLED_STATUSES = Row(IN_TROUBLE, "", "", read.http_status, "408, 429, 5*")

# The first row that matches decides, so a library's special cases come before the conventions.
# fmt: off
TABLE = (
    Row(NOT_ASKED, "recloser", "CircuitOpenError, BulkheadFullError"),

    # Web frameworks: a visitor's bad request, or a limit on that visitor
    Row(ANSWERED, "django", "ObjectDoesNotExist, MultipleObjectsReturned, Http404, InvalidPage"),
    Row(ANSWERED, "django", "DatabaseError", read.message,
        "Forced update did not affect*, Save with update_fields did not affect*"),
    Row(NOT_ASKED, "django",
        "BadRequest, PermissionDenied, SuspiciousOperation, ValidationError, FieldError, "
        "MultiPartParserError, UnreadablePostError, SynchronousOnlyOperation, "
        "TransactionManagementError"),
    Row(NOT_ASKED, "rest_framework", "Throttled"),
    Row(NOT_ASKED, "flask_limiter, slowapi", "RateLimitExceeded"),
    Row(NOT_ASKED, "fastapi", "RequestValidationError, WebSocketRequestValidationError"),
    Row(NOT_ASKED, "starlette", "ClientDisconnect, WebSocketDisconnect"),
    Row(NOT_ASKED, "werkzeug", "ClientDisconnected"),

    # ORMs
    Row(WRAPPER, "django, peewee", "DatabaseError, InterfaceError"),
    Row(WRAPPER, "sqlalchemy", "StatementError, Error"),  # `Error` is its stand-in for asyncpg's
    Row(ANSWERED, "sqlalchemy",
        "NoResultFound, MultipleResultsFound, StaleDataError, ObjectDeletedError, "
        "NoSuchTableError"),
    # `TimeoutError` is its pool's, and `InvalidRequestError` includes `PendingRollbackError`.
    Row(NOT_ASKED, "sqlalchemy",
        "TimeoutError, InvalidRequestError, ArgumentError, CompileError, FlushError, "
        "DetachedInstanceError"),
    Row(ANSWERED, "peewee, mongoengine", "DoesNotExist, MultipleObjectsReturned, NotUniqueError"),
    Row(ANSWERED, "tortoise", "DoesNotExist, MultipleObjectsReturned, IntegrityError"),
    Row(NOT_ASKED, "mongoengine, tortoise", "ValidationError"),

    # SQL drivers' pools
    Row(IN_TROUBLE, "psycopg_pool", "PoolTimeout, TooManyRequests",
        read.psycopg_pool_state, "unable to connect"),
    Row(NOT_ASKED, "psycopg_pool", "PoolTimeout, TooManyRequests, PoolClosed"),
    Row(NOT_ASKED, "psycopg2, mysql", "PoolError"),

    # MySQL's SQLSTATEs are too coarse, and not every driver has them. First, the account's limits.
    Row(IN_TROUBLE, _MYSQL, "Error", read.mysql_number, "1203, 1226"),
    # A row's lock, a deadlock, SIGNAL, a CHECK, and bad values and columns.
    Row(ANSWERED, _MYSQL, "Error", read.mysql_number,
        "1205, 3572, 1213, 1644, 3819, 4025, 1048, 1052, 1054, 1242, 1267, 1292, 1364, 1366, "
        "1690, 3140"),
    Row(NOT_ASKED, _MYSQL, "Error", read.mysql_number, "2014"),  # commands out of sync

    # 25006 is a write to a server that has become a replica.
    Row(IN_TROUBLE, "", "", read.sqlstate, "08*, 25006, 28*, 3D*, 53*, 57*, 58*, XX*"),
    # A database that takes no connections, whose 55000 is otherwise about one object.
    Row(IN_TROUBLE, "", "", read.postgres_function, "CheckMyDatabase"),
    # 55P03 is a row's lock. 45 and P0 are raised by a trigger or a function.
    Row(ANSWERED, "", "", read.sqlstate,
        "0A*, 21*, 22*, 23*, 2B*, 40*, 42*, 44*, 45*, 54*, 55000, 55P03, P0*"),
    # A misused cursor, transaction or savepoint. Such a statement says nothing new.
    Row(NOT_ASKED, "", "", read.sqlstate, "24*, 25*, 2D*, 34*, 3B*"),
    Row(ANSWERED, "", "", read.postgres_function, "exec_stmt_raise"),  # RAISE, with the app's code
    Row(ANSWERED, "psycopg2", "TransactionRollbackError, LockNotAvailable, RaiseException"),
    Row(ANSWERED, "asyncpg", "DataError"),
    Row(NOT_ASKED, "asyncpg", "InterfaceError", read.message,
        "the number of query arguments*, the server expects*, *another operation is in progress*"),
    Row(NOT_ASKED, "psycopg", "OperationalError", read.message, "*number of parameters must be*"),
    # An unknown table or bad syntax, which sqlite3 calls an `OperationalError`.
    Row(ANSWERED, "sqlite3", "Error", read.sqlite_code, "SQLITE_ERROR"),
    Row(ANSWERED, PEP_249, "IntegrityError, DataError, ProgrammingError, NotSupportedError"),
    Row(IN_TROUBLE, PEP_249, "DatabaseError"),
    Row(IN_TROUBLE, "sqlalchemy", "DBAPIError"),
    Row(NOT_ASKED, "sqlalchemy", "StatementError"),  # a value that could not be bound

    # Redis
    Row(NOT_ASKED, _REDIS, "MaxConnectionsError, DataError"),
    Row(NOT_ASKED, _REDIS, "ConnectionError", read.message,
        "No connection available*, Too many connections"),
    Row(IN_TROUBLE, _REDIS, "WatchError", read.message, "A ConnectionError*, A TimeoutError*"),
    Row(IN_TROUBLE, _REDIS,
        "OutOfMemoryError, ReadOnlyError, ClusterError, TryAgainError, AskError"),
    Row(IN_TROUBLE, _REDIS, "ResponseError", read.redis_code,
        "BUSY, MISCONF, NOREPLICAS, MASTERDOWN, OOM, UNBLOCKED"),
    Row(ANSWERED, _REDIS, "ResponseError", read.redis_code, "*"),
    Row(ANSWERED, _REDIS, "WatchError, LockError, NoScriptError, NoPermissionError"),

    # MongoDB
    Row(NOT_ASKED, "pymongo", "WaitQueueTimeoutError, InvalidOperation, InvalidName"),
    Row(NOT_ASKED, "bson", "InvalidId, InvalidDocument, InvalidStringData"),
    Row(IN_TROUBLE, "pymongo", "ConnectionFailure, ExecutionTimeout, WriteConcernError"),
    # Those that the driver retries; then internal errors, a login, time, room and throttling.
    Row(IN_TROUBLE, "pymongo", "OperationFailure", read.mongo_code,
        "6, 7, 89, 91, 134, 189, 262, 9001, 10058, 10107, 11600, 11602, 13435, 13436, "
        "1, 8, 18, 50, 64, 133, 146, 202, 462, 8000, 14031, 16500"),
    Row(ANSWERED, "pymongo", "OperationFailure", read.mongo_code, "*"),
    Row(ANSWERED, "pymongo, gridfs", "DuplicateKeyError, CollectionInvalid, NoFile, FileExists"),

    # gRPC
    Row(NOT_ASKED, "grpc", "RpcError", read.grpc_details,
        "Exception serializing request!, Exception iterating requests!, Invalid metadata"),
    # A limit on one message, which has the code of an overload.
    Row(ANSWERED, "grpc", "RpcError", read.grpc_details,
        "*message larger than max*, *message exceeds maximum size*, *metadata size exceeds*"),
    Row(ANSWERED, "grpc", "RpcError", read.grpc_code,
        "INVALID_ARGUMENT, NOT_FOUND, ALREADY_EXISTS, PERMISSION_DENIED, UNAUTHENTICATED, "
        "FAILED_PRECONDITION, ABORTED, OUT_OF_RANGE"),
    Row(NOT_ASKED, "grpc", "RpcError", read.grpc_code, "CANCELLED"),
    Row(IN_TROUBLE, "grpc", "RpcError", read.grpc_code, "*"),
    Row(NOT_ASKED, "google", "Cancelled"),

    # AWS. These are the codes that botocore retries, less two. `TransactionInProgressException` is
    # about one request, and `LimitExceededException` mostly about one user or one quota.
    Row(IN_TROUBLE, "botocore", "ClientError, WaiterError", read.aws_code,
        "Throttling*, ThrottledException, RequestThrottled*, TooManyRequestsException, "
        "ProvisionedThroughputExceeded*, RequestLimitExceeded, BandwidthLimitExceeded, SlowDown, "
        "EC2ThrottledException, RequestTimeout*, PriorRequestNotComplete, "
        "DescribeStream:LimitExceededException, ListShards:LimitExceededException"),
    Row(NOT_ASKED, "botocore", "ParamValidationError"),
    Row(ANSWERED, "botocore", "EventStreamError", read.aws_code,
        "validationException, ValidationException, accessDeniedException, "
        "resourceNotFoundException, ResourceNotFoundException, BadRequestException"),
    Row(IN_TROUBLE, "botocore", "EventStreamError"),
    Row(ANSWERED, "boto3", "S3UploadFailedError", read.aws_code_in_message,
        "AccessDenied, NoSuchBucket, EntityToo*, Invalid*, KeyTooLong*, MetadataTooLarge"),

    # Other SDKs
    Row(ANSWERED, "stripe", "StripeError", read.stripe_code, "lock_timeout"),  # one object's 429
    Row(IN_TROUBLE, "stripe", "RateLimitError"),  # which can be a 400
    Row(NOT_ASKED, "stripe", "SignatureVerificationError"),
    Row(ANSWERED, "openai", "LengthFinishReasonError, ContentFilterFinishReasonError"),
    Row(IN_TROUBLE, "smtplib", "SMTPException", read.smtp_code, "421, 451, 454"),
    Row(ANSWERED, "smtplib", "SMTPRecipientsRefused"),
    Row(ANSWERED, "smtplib", "SMTPSenderRefused, SMTPDataError", read.smtp_code, "55*"),

    # HTTP clients: a bad request or a full pool, and then statuses that are no answer
    Row(NOT_ASKED, _HTTPX, "PoolTimeout, InvalidURL, UnsupportedProtocol, LocalProtocolError"),
    Row(NOT_ASKED, "requests", "InvalidURL, InvalidSchema, MissingSchema, UnrewindableBodyError"),
    Row(NOT_ASKED, "urllib3", "EmptyPoolError, LocationValueError"),
    Row(NOT_ASKED, "aiohttp", "InvalidURL, NonHttpUrlClientError"),
    Row(IN_TROUBLE, "requests, azure", "TooManyRedirects, TooManyRedirectsError"),
    Row(IN_TROUBLE, "aiohttp", "ClientHttpProxyError, HttpProcessingError"),
    # aiohttp reports a response that it cannot parse as a 400 of its own making.
    Row(IN_TROUBLE, "aiohttp", "ClientResponseError", read.cause, "HttpProcessingError"),

    TROUBLED_STATUSES,
    Row(ANSWERED, "", "", read.http_status, "3*, 4*"),

    # An error inside a 200 stream is trouble, unless it blames the request.
    Row(ANSWERED, "openai, anthropic", "APIError", read.llm_code,
        "invalid_*, authentication_error, permission_error, billing_error, not_found_error, "
        "request_too_large, context_length_exceeded, content_filter, content_policy_violation"),

    # Answers whose class has no status. They mean this with a status or without one.
    Row(ANSWERED, "botocore", "WaiterError"),  # what it waits for is late, or has failed
    Row(ANSWERED, "stripe", "CardError, InvalidRequestError, IdempotencyError"),
    Row(ANSWERED, "elasticsearch", "NotFoundError, ConflictError, BadRequestError"),
    Row(ANSWERED, "azure",
        "ResourceNotFoundError, ResourceExistsError, ResourceModifiedError, "
        "ResourceNotModifiedError"),

    # A value that cannot be sent, for which psycopg2, sqlite3 and codecs have no class of their own
    Row(NOT_ASKED, "builtins", "ValueError, OverflowError", read.message,
        "A string literal cannot contain NUL*, Python int too large to convert to SQLite INTEGER"),
    Row(NOT_ASKED, "builtins", "ValueError, TypeError", read.message,
        "*' expected a number but got *"),  # Django's, as for `filter(id="abc")`
    Row(NOT_ASKED, "builtins", "ValueError", read.message, "metadata was invalid: *"),  # old gRPC's
    Row(NOT_ASKED, "builtins", "UnicodeEncodeError", read.encoding_reason,
        "surrogates not allowed"),

    Row(IN_TROUBLE, "builtins", "TimeoutError, ConnectionError"),
)

# What a view raises in order to respond. Whatever caused it has been dealt with.
_RESPONSES = (
    Row(None, "starlette", "HTTPException, WebSocketException"),
    Row(None, "werkzeug, webob, pyramid, aiohttp, litestar, sanic", "HTTPException"),
    Row(None, "django", "Http404, PermissionDenied, BadRequest"),
    Row(None, "rest_framework", "APIException"),
    Row(None, "falcon", "HTTPError, HTTPStatus"),
)
# fmt: on


def meaning_of(error: BaseException) -> Meaning | None:
    """What this error says by itself, or None if that is left to its cause."""
    return _look_up(error, until_wrapper=_wraps_a_known_error(error))


def _wraps_a_known_error(error: BaseException) -> bool:
    for _ in range(2):  # SQLAlchemy wraps asyncpg's twice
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
    if is_its_own and kind.__module__ == "psycopg2.errors":  # one class for each SQLSTATE
        return True
    if (of_class := _look_up(kind)) is not None:
        return of_class is meaning
    has_status = bool(_codes(read.http_status, error))
    return is_its_own and has_status and not read.is_for_any_status(kind)


def is_response(error: BaseException) -> bool:
    """Whether this is a web framework's way to respond, such as `HTTPException`."""
    return any(row.covers(class_of(error)) for row in _RESPONSES)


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
            found[row.reader] = _codes(row.reader, subject)
        if any(map(row.has, found[row.reader])):
            return row.meaning
    return None


def _codes(reader: Callable[[object], Codes], subject: object) -> list[str]:
    codes: list[str] = []
    with suppress(Exception):  # the attributes may be missing, or anyone's properties
        for code in reader(subject):
            if isinstance(code, str | int):
                codes.append(str(code))
    return codes
