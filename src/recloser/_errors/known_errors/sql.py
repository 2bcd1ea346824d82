"""The rows for ORMs and SQL drivers.

An error that a server sent about one statement is an answer, unless a row knows it as trouble.
"""

from .. import error_readers as read
from ..error_readers import PEP_249
from .row import ANSWERED, IN_TROUBLE, NOT_ASKED, WRAPPER, Row

_CLICKHOUSE = "clickhouse_connect, clickhouse_driver"
_MYSQL = "pymysql, MySQLdb, mysql"

# fmt: off
SQL = (
    # ORMs
    Row(WRAPPER, "django, peewee", "DatabaseError, InterfaceError"),
    # `Error` is the class that SQLAlchemy puts around asyncpg's errors.
    Row(WRAPPER, "sqlalchemy", "StatementError, Error"),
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

    # MySQL's SQLSTATEs are too coarse, and not every driver has them, so it goes by number.
    # A login that is refused, or a database that is unknown or was never chosen
    Row(IN_TROUBLE, _MYSQL, "Error", read.mysql_number,
        "1042, 1043, 1044, 1045, 1046, 1049, 1129, 1130, 1251, 1524, 1698, 1820, 1862, 3118, "
        "3159, 3955, 4150, 4151"),
    # A shutdown or a lost connection
    Row(IN_TROUBLE, _MYSQL, "Error", read.mysql_number,
        "1053, 1077, 1078, 1079, 1080, 1081, 1152, 1154, 1155, 1156, 1157, 1158, 1159, 1160, "
        "1161, 1184, 1927, 3032, 3168, 3169, 4031"),
    # No more disk, memory, threads or connections, or an account's limit
    Row(IN_TROUBLE, _MYSQL, "Error", read.mysql_number,
        "1021, 1037, 1038, 1040, 1041, 1114, 1135, 1197, 1203, 1206, 1226, 1461, 1637, 1705, "
        "1878, 3015, 3019, 3675"),
    # A server that only reads
    Row(IN_TROUBLE, _MYSQL, "Error", read.mysql_number, "1036, 1223, 1290, 1792, 1836, 1874"),
    # A statement that was killed or ran out of time
    Row(IN_TROUBLE, _MYSQL, "Error", read.mysql_number, "1028, 1317, 1689, 1969, 3024"),
    # Failing storage, corruption, and errors that the server cannot explain
    Row(IN_TROUBLE, _MYSQL, "Error", read.mysql_number,
        "1004, 1015, 1016, 1017, 1018, 1023, 1024, 1026, 1030, 1032, 1033, 1034, 1035, 1105, "
        "1180, 1181, 1194, 1195, 1534, 1598, 1712, 1812, 1815, 1817, 1877, 1932, 3000"),
    # A cluster that is not ready: Galera, NDB, a federated table, a group, ProxySQL or TiDB
    Row(IN_TROUBLE, _MYSQL, "Error", read.mysql_number,
        "1047, 1296, 1297, 1429, 3100, 9001, 9002, 9003, 9004, 9005, 9006"),
    Row(ANSWERED, _MYSQL, "Error", read.mysql_sender, "server"),
    # Commands out of sync, and a packet that is too large for the client
    Row(NOT_ASKED, _MYSQL, "Error", read.mysql_number, "2014, 2020"),

    # The server ends the connection, but only because the app left a transaction idle.
    Row(NOT_ASKED, "", "", read.sqlstate, "25P03"),
    # These are about the whole connection or server, whatever their SQLSTATE.
    Row(IN_TROUBLE, "", "", read.postgres_severity, "FATAL, PANIC"),
    # 25006 is a write to a server that has become a replica, and 25P04 a transaction's timeout.
    # 40003 is a cluster that cannot tell whether it committed. HV is about a foreign server.
    Row(IN_TROUBLE, "", "", read.sqlstate,
        "08*, 25006, 25P04, 28*, 3D*, 40003, 53*, 57*, 58*, 70100, F0*, HV001, HV00N, HV014, XX*"),
    # A misused cursor, transaction or savepoint. Such a statement says nothing new.
    Row(NOT_ASKED, "", "", read.sqlstate, "24*, 25*, 2D*, 34*, 3B*"),
    Row(ANSWERED, "", "", read.sqlstate, "*"),

    # ClickHouse. clickhouse-driver gives its own errors the server's codes.
    Row(NOT_ASKED, "clickhouse_driver",
        "TypeMismatchError, TooLargeStringSize, CannotParseUuidError, CannotParseDomainError, "
        "PartiallyConsumedQueryError"),
    # A login that is refused, or a database that is unknown
    Row(IN_TROUBLE, _CLICKHOUSE, "Error", read.clickhouse_code, "81, 192, 193, 194, 195, 516, 720"),
    # A shutdown or a lost connection, to the client, another server or the storage
    Row(IN_TROUBLE, _CLICKHOUSE, "Error", read.clickhouse_code,
        "3, 32, 86, 95, 96, 99, 100, 101, 102, 198, 209, 210, 217, 236, 279, 499, 500"),
    # No more disk, memory, threads, connections or parts, or an account's quota
    Row(IN_TROUBLE, _CLICKHOUSE, "Error", read.clickhouse_code,
        "173, 201, 202, 203, 241, 243, 252, 364, 439, 574, 692, 700, 745, 749, 762, 777, 778"),
    # A statement that was killed or ran out of time
    Row(IN_TROUBLE, _CLICKHOUSE, "Error", read.clickhouse_code,
        "159, 160, 394, 473, 1017, 1019, 1020"),
    # Failing storage, corruption, and errors that the server cannot explain
    Row(IN_TROUBLE, _CLICKHOUSE, "Error", read.clickhouse_code,
        "33, 40, 49, 74, 75, 76, 204, 226, 246, 271, 425, 695, 722, 740, 1000, 1001, 1002"),
    # A cluster that is not ready, or a replica that only reads
    Row(IN_TROUBLE, _CLICKHOUSE, "Error", read.clickhouse_code,
        "225, 242, 244, 254, 265, 285, 286, 289, 297, 319, 341, 369, 415, 529, 659, 904, 999"),
    Row(ANSWERED, _CLICKHOUSE, "Error", read.clickhouse_code, "*"),

    # Errors with no code from a server, most of which the driver made itself
    Row(ANSWERED, "psycopg2", "TransactionRollbackError, LockNotAvailable, RaiseException"),
    Row(ANSWERED, "asyncpg", "DataError"),
    Row(NOT_ASKED, "asyncpg", "InterfaceError", read.message,
        "the number of query arguments*, the server expects*, *another operation is in progress*"),
    Row(NOT_ASKED, "psycopg, psycopg2", "InterfaceError", read.message,
        "the cursor is closed, cursor already closed"),
    Row(NOT_ASKED, "psycopg", "OperationalError", read.message, "*number of parameters must be*"),
    # An unknown table or bad syntax, which sqlite3 calls an `OperationalError`.
    Row(ANSWERED, "sqlite3", "Error", read.sqlite_code, "SQLITE_ERROR"),
    Row(ANSWERED, PEP_249, "IntegrityError, DataError, ProgrammingError, NotSupportedError"),
    Row(IN_TROUBLE, PEP_249, "DatabaseError"),
    Row(IN_TROUBLE, "sqlalchemy", "DBAPIError"),
    Row(NOT_ASKED, "sqlalchemy", "StatementError"),  # A value could not be bound.
)
# fmt: on
