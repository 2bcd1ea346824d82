"""What each client's operations are called."""

from tests.core.scenes import status

NAMES = {
    **{driver: {"connecting", "SELECT"} for driver in ("psycopg", "psycopg2", "asyncpg")},
    **{driver: {"connecting", "SELECT sqlite_master"} for driver in ("sqlite", "aiosqlite")},
    "redis": {"GET"},
    "boto3": {"HeadObject"},
    "grpc": {"/test.Act/One"},
    "openai": {"GET /models/ok"},
    "anthropic": {"GET /*/models/ok"},
}


def test_an_operation_is_named_without_its_arguments(service, guarded, registry, request):
    guarded()
    service.ask()
    names = {each["name"] for each in status(registry, "it", trusted=True)["operations"]}
    assert names == NAMES[request.node.callspec.id.partition("-")[0]]
