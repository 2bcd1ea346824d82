"""The whole table in order, with the rows for web frameworks, SDKs and HTTP.

To teach Recloser an error, add a row here or in a part, and the same row to docs/errors.md.
"""

from .. import error_readers as read
from .row import ANSWERED, IN_TROUBLE, NOT_ASKED, Row
from .services import SERVICES
from .sql import SQL

_HTTPX = "httpx, httpx2"

# A 4xx is an answer, unless it says that the dependency is slow or swamped.
TROUBLED_STATUSES = Row(IN_TROUBLE, "", "", read.http_status, "408, 429, 5*")
# GitHub and others throttle with a 403. One that forbids would not name a time to come back.
THROTTLING_403 = Row(IN_TROUBLE, "", "", read.status_with_retry_after, "403")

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

    *SQL,
    *SERVICES,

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

    # A `lock_timeout` is a 429 about one object, and not about the service.
    Row(ANSWERED, "stripe", "StripeError", read.stripe_code, "lock_timeout"),
    Row(IN_TROUBLE, "stripe", "RateLimitError"),  # Its status can be 400.
    Row(NOT_ASKED, "stripe", "SignatureVerificationError"),
    Row(ANSWERED, "openai", "LengthFinishReasonError, ContentFilterFinishReasonError"),
    Row(ANSWERED, "hvac", "InvalidRequest, Unauthorized, Forbidden, InvalidPath"),
    Row(NOT_ASKED, "hvac", "ParamValidationError"),
    Row(NOT_ASKED, "slack_sdk", "SlackObjectFormationError"),
    Row(IN_TROUBLE, "smtplib", "SMTPException", read.smtp_code, "421, 451, 454"),
    Row(ANSWERED, "smtplib", "SMTPRecipientsRefused"),
    Row(ANSWERED, "smtplib", "SMTPSenderRefused, SMTPDataError", read.smtp_code, "55*"),

    # XML-RPC's own codes for the server's side: internal, application, system and transport
    Row(IN_TROUBLE, "xmlrpc", "Fault", read.xmlrpc_code, "-32603, -32500, -32400, -32300"),
    # Python's server gives one code to whatever was raised. These are a bad method or argument.
    Row(ANSWERED, "xmlrpc", "Fault", read.xmlrpc_string,
        "<class 'Exception'>:method *, <class 'TypeError'>*, <class 'ValueError'>*, "
        "<class 'KeyError'>*"),
    Row(IN_TROUBLE, "xmlrpc", "Fault", read.xmlrpc_string, "<class *"),
    Row(ANSWERED, "xmlrpc", "Fault", read.xmlrpc_code, "*"),

    # SOAP
    Row(ANSWERED, "zeep", "Fault", read.soap_code,
        "Client, Sender, MustUnderstand, VersionMismatch, DataEncodingUnknown"),
    Row(NOT_ASKED, "zeep", "ValidationError"),

    # HTTP clients: a bad request or a full pool, and then statuses that are no answer
    Row(NOT_ASKED, _HTTPX, "PoolTimeout, InvalidURL, UnsupportedProtocol, LocalProtocolError"),
    Row(NOT_ASKED, "requests", "InvalidURL, InvalidSchema, MissingSchema, UnrewindableBodyError"),
    Row(NOT_ASKED, "urllib3", "EmptyPoolError, LocationValueError"),
    Row(NOT_ASKED, "aiohttp", "InvalidURL, NonHttpUrlClientError"),
    # A redirect asks for the body again, and the caller gave one that can be read only once.
    Row(NOT_ASKED, "aiohttp", "ClientPayloadError", read.message,
        "Cannot follow redirect with a consumed request body*"),
    Row(NOT_ASKED, _HTTPX, "StreamConsumed"),
    Row(IN_TROUBLE, "requests, azure", "TooManyRedirects, TooManyRedirectsError"),
    Row(IN_TROUBLE, "aiohttp", "ClientHttpProxyError, HttpProcessingError"),
    # aiohttp reports a response that it cannot parse as a 400 of its own making.
    Row(IN_TROUBLE, "aiohttp", "ClientResponseError", read.cause, "HttpProcessingError"),

    TROUBLED_STATUSES,
    THROTTLING_403,
    Row(ANSWERED, "", "", read.http_status, "3*, 4*"),

    # An error inside a 200 stream is trouble, unless it blames the request.
    Row(ANSWERED, "openai, anthropic", "APIError", read.llm_code,
        "invalid_*, authentication_error, permission_error, billing_error, not_found_error, "
        "request_too_large, context_length_exceeded, content_filter, content_policy_violation"),

    # Slack sends its errors with a 200. slack_sdk makes up the last, for a page that is not JSON.
    Row(IN_TROUBLE, "slack_sdk", "SlackApiError", read.slack_code,
        "internal_error, fatal_error, service_unavailable, request_timeout, ratelimited, "
        "rate_limited, Received a response in a non-JSON format*"),
    Row(ANSWERED, "slack_sdk", "SlackApiError", read.slack_code, "*"),

    # Answers whose class has no status. They mean this with a status or without one.
    Row(ANSWERED, "botocore", "WaiterError"),  # The awaited resource is late, or has failed.
    Row(ANSWERED, "stripe", "CardError, InvalidRequestError, IdempotencyError"),
    Row(ANSWERED, "elasticsearch", "NotFoundError, ConflictError, BadRequestError"),
    Row(ANSWERED, "azure",
        "ResourceNotFoundError, ResourceExistsError, ResourceModifiedError, "
        "ResourceNotModifiedError"),

    # A value that cannot be sent, for which psycopg2, sqlite3 and codecs have no class of their own
    Row(NOT_ASKED, "builtins", "ValueError, OverflowError", read.message,
        "A string literal cannot contain NUL*, Python int too large to convert to SQLite INTEGER"),
    Row(NOT_ASKED, "builtins", "ValueError, TypeError", read.message,
        "*' expected a number but got *"),  # Django raises this for `filter(id="abc")`.
    # Older releases of gRPC raise this.
    Row(NOT_ASKED, "builtins", "ValueError", read.message, "metadata was invalid: *"),
    Row(NOT_ASKED, "builtins", "UnicodeEncodeError", read.encoding_reason,
        "surrogates not allowed"),

    Row(IN_TROUBLE, "builtins", "TimeoutError, ConnectionError"),
)

# What a view raises in order to respond. Whatever caused it has been dealt with.
RESPONSES = (
    Row(None, "starlette", "HTTPException, WebSocketException"),
    Row(None, "werkzeug, webob, pyramid, aiohttp, litestar, sanic", "HTTPException"),
    Row(None, "django", "Http404, PermissionDenied, BadRequest"),
    Row(None, "rest_framework", "APIException"),
    Row(None, "falcon", "HTTPError, HTTPStatus"),
)
# fmt: on
