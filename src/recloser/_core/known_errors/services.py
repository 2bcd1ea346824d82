"""The rows for stores, queues and other servers that have a protocol of their own."""

from .. import error_readers as read
from .row import ANSWERED, IN_TROUBLE, NOT_ASKED, Row

_REDIS = "redis, valkey"

# fmt: off
SERVICES = (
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
)
# fmt: on
