"""The rows for ORMs and SQL drivers."""

from .. import error_readers as read
from ..error_readers import PEP_249
from .row import ANSWERED, IN_TROUBLE, NOT_ASKED, WRAPPER, Row

_MYSQL = "pymysql, MySQLdb, mysql"

# fmt: off
SQL = (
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
)
# fmt: on
