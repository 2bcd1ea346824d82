"""Clients with the shape of a better-known one: Valkey's, and Anthropic's for the clouds."""

import pytest

from recloser import CircuitOpenError
from tests.clients.counts import counted
from tests.clients.services.checks import at_the_deadline, only, warmed_up
from tests.clients.services.drivers import CLOUD_LLMS, VALKEY

pytestmark = pytest.mark.slow


@only(*VALKEY, *CLOUD_LLMS)
def test_it_is_judged_timed_and_refused_in_its_own_terms(service, guarded):
    breaker = guarded()
    for act, text in (("wrong", "WRONGTYPE|404"), ("trouble", "maxmemory|503")):
        with pytest.raises(Exception, match=text):
            service.ask(act)
    assert counted(breaker) == {"success": 1, "failure": 1}
    warmed_up(service, breaker, call_timeout=0.1)
    service.freeze()
    with at_the_deadline(service, 0.1):
        service.ask()
    breaker.force_open()
    for client in (service.client, service.derive()):
        with pytest.raises(CircuitOpenError) as caught:
            service.ask(client=client)
        assert isinstance(caught.value, service.connection_error)


@only(*CLOUD_LLMS)
def test_an_error_inside_a_stream_is_a_failure_unless_it_blames_the_request(service, guarded):
    breaker = guarded()
    service.read(service.open("ok"))
    for act in ("refusal", "error"):
        with pytest.raises((service.sdk.APIStatusError, ValueError)):  # older ones, on Bedrock
            service.read(service.open(act))
    assert counted(breaker) == {"success": 2, "failure": 1}
