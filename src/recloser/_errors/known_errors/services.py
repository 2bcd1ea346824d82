"""The rows for stores, queues and other servers that have a protocol of their own."""

from .. import error_readers as read
from .row import ANSWERED, IN_TROUBLE, NOT_ASKED, Row

_KAFKA = "kafka, aiokafka, confluent_kafka, cimpl"  # `cimpl` is confluent-kafka's part in C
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
    # The first line has the codes that the driver retries. The second has internal errors, failed
    # logins, timeouts, lack of space and throttling.
    Row(IN_TROUBLE, "pymongo", "OperationFailure", read.mongo_code,
        "6, 7, 89, 91, 134, 189, 262, 9001, 10058, 10107, 11600, 11602, 13435, 13436, "
        "1, 8, 18, 50, 64, 133, 146, 202, 462, 8000, 14031, 16500"),
    Row(ANSWERED, "pymongo", "OperationFailure", read.mongo_code, "*"),
    Row(ANSWERED, "pymongo, gridfs", "DuplicateKeyError, CollectionInvalid, NoFile, FileExists"),

    # Neo4j. Some of what it blames on the client is a login, a replica or a timeout.
    Row(NOT_ASKED, "neo4j",
        "ConnectionAcquisitionTimeoutError, SessionError, TransactionError, ResultConsumedError, "
        "ResultFailedError"),
    Row(ANSWERED, "neo4j",
        "CypherSyntaxError, CypherTypeError, ConstraintError, ResultNotSingleError"),
    Row(ANSWERED, "neo4j", "Neo4jError", read.neo4j_code,
        "*.DeadlockDetected*, *.LockAcquisitionTimeout*, *.Outdated*, *.Security.Forbidden*"),
    Row(IN_TROUBLE, "neo4j", "Neo4jError", read.neo4j_code,
        "*.Security.*, *.Cluster.*, *ReadOnly*, *.DatabaseNotFound*, *.TransactionTimedOut*, "
        "*.Terminated*, *.LockClientStopped*"),
    Row(ANSWERED, "neo4j", "Neo4jError", read.neo4j_code, "Neo.ClientError.*"),

    # memcached. At its limit of connections it says ERROR, as it does to an unknown command.
    Row(NOT_ASKED, "pymemcache", "MemcacheIllegalInputError"),
    Row(IN_TROUBLE, "pymemcache", "MemcacheUnknownCommandError"),
    Row(ANSWERED, "pymemcache", "MemcacheClientError"),
    Row(ANSWERED, "pymemcache", "MemcacheServerError", read.text, "*object too large*"),

    # Kafka. The codes below -1 are confluent-kafka's own. These are for misuse and serializers.
    Row(NOT_ASKED, _KAFKA, "KafkaException", read.kafka_code, "-186, -172, -162, -161"),
    # An unknown topic or partition, or the end of one
    Row(ANSWERED, _KAFKA, "KafkaException", read.kafka_code, "-188, -190, -191"),
    # No leader, coordinator or replicas; then time, the network, storage, throttling and logins
    Row(IN_TROUBLE, _KAFKA, "KafkaError, KafkaException", read.kafka_code,
        "-*, 5, 6, 8, 9, 11, 14, 15, 16, 19, 20, 41, 72, 74, 75, 78, 80, 83, 129, "
        "7, 13, 2, 45, 56, 89, 33, 34, 35, 58"),
    Row(ANSWERED, _KAFKA, "KafkaError, KafkaException", read.kafka_code, "*"),
    Row(ANSWERED, _KAFKA, "CommitFailedError, RecordTooLargeError"),

    # AMQP. RabbitMQ gives a refused login, and a queue that is down, the codes of answers.
    Row(IN_TROUBLE, "amqp, pika, aiormq", "AMQPError", read.text,
        "*Login was refused*, *is down or inaccessible*, *due to timeout*"),
    # The protocol's soft errors, which close a channel and leave the connection.
    Row(ANSWERED, "amqp, pika", "ChannelError, ChannelClosedByBroker", read.amqp_code,
        "311, 312, 313, 403, 404, 405, 406"),
    Row(ANSWERED, "aiormq, aio_pika",
        "ChannelAccessRefused, ChannelNotFoundEntity, ChannelLockedResource, "
        "ChannelPreconditionFailed, PublishError, QueueEmpty"),
    Row(ANSWERED, "pika", "UnroutableError"),
    Row(NOT_ASKED, "pika", "ShortStringTooLong, UnsupportedAMQPFieldException"),

    # LDAP and SSH. A password here is often a visitor's, so a wrong one is an answer.
    Row(NOT_ASKED, "ldap3",
        "LDAPInvalidFilterError, LDAPInvalidDnError, LDAPInvalidValueError, LDAPAttributeError, "
        "LDAPObjectClassError, LDAPUserNameIsMandatoryError, LDAPPasswordIsMandatoryError, "
        "LDAPSASLPrepError"),
    Row(IN_TROUBLE, "ldap3", "LDAPOperationResult, LDAPBindError", read.ldap_result,
        "operationsError, protocolError, timeLimitExceeded, adminLimitExceeded, busy, "
        "unavailable, loopDetected, other, lcupResourcesExhausted, canceled"),
    Row(ANSWERED, "ldap3", "LDAPOperationResult, LDAPBindError", read.ldap_result, "*"),
    Row(IN_TROUBLE, "paramiko", "AuthenticationException", read.message,
        "Authentication timeout*, *transport shut down*"),
    Row(ANSWERED, "paramiko", "AuthenticationException"),
)
# fmt: on
