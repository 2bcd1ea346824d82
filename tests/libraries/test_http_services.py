"""Slack, Vault and SOAP, against a loopback server that answers as it is told to."""

import asyncio
from io import StringIO

import hvac
import pytest
import zeep
from slack_sdk import WebClient
from slack_sdk.errors import SlackApiError
from slack_sdk.models.blocks import SectionBlock
from slack_sdk.web.async_client import AsyncWebClient

from tests.errors.verdicts import outcome, wait_after
from tests.libraries.own_errors import raised_by


def post(url, **options):
    WebClient("xoxb-fake", base_url=url).chat_postMessage(channel="a", text="b", **options)


def post_async(url):
    asyncio.run(AsyncWebClient("xoxb-fake", base_url=url).chat_postMessage(channel="a", text="b"))


@pytest.mark.parametrize("send", [post, post_async])
@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (200, {"ok": False, "error": "channel_not_found"}, "success"),
        (200, {"ok": False, "error": "token_revoked"}, "success"),
        (200, {"ok": False, "error": "internal_error"}, "failure"),
        (200, "<html>Maintenance</html>", "failure"),
        (429, {"ok": False, "error": "ratelimited"}, "failure"),
        (503, {"ok": False, "error": "anything"}, "failure"),
    ],
)
def test_slack(api, send, status, body, expected):
    api.answer(status, body)
    error = raised_by(send, api.url)
    assert outcome(error) == outcome(error, fail_on=SlackApiError) == expected


def test_slacks_retry_after_sets_the_wait(api):
    api.answer(429, {"ok": False, "error": "ratelimited"}, {"Retry-After": "17"})
    assert wait_after(raised_by(post, api.url)) == 17


def test_a_block_that_slack_sdk_will_not_send_is_ignored(api):
    assert outcome(raised_by(post, api.url, blocks=[SectionBlock(text="x" * 4000)])) == "ignored"


@pytest.mark.parametrize("status", [400, 401, 403, 404, 429, 500, 501, 502, 503, 504])
def test_vault(api, status):
    api.answer(status, {"errors": []})
    read = hvac.Client(api.url, token="fake").secrets.kv.v2.read_secret_version
    error = raised_by(read, "missing", raise_on_deleted_version=True)
    expected = "success" if status < 429 else "failure"
    assert outcome(error) == outcome(error, fail_on=hvac.exceptions.VaultError) == expected


def test_an_argument_that_hvac_will_not_send_is_ignored(api):
    transit = hvac.Client(api.url, token="fake").secrets.transit
    assert outcome(raised_by(transit.create_key, "a", key_type="nonsense")) == "ignored"


WSDL = """<definitions xmlns="http://schemas.xmlsoap.org/wsdl/" xmlns:t="urn:t"
    xmlns:soap="http://schemas.xmlsoap.org/wsdl/{binding}/"
    xmlns:xsd="http://www.w3.org/2001/XMLSchema" targetNamespace="urn:t">
  <message name="Ask"><part name="id" type="xsd:int"/></message>
  <portType name="Port"><operation name="ask"><input message="t:Ask"/></operation></portType>
  <binding name="Binding" type="t:Port">
    <soap:binding style="rpc" transport="http://schemas.xmlsoap.org/soap/http"/>
    <operation name="ask">
      <soap:operation soapAction="ask"/><input><soap:body use="literal" namespace="urn:t"/></input>
    </operation>
  </binding>
</definitions>"""
FAULTS = {
    "soap": """<s:Envelope xmlns:s="http://schemas.xmlsoap.org/soap/envelope/"><s:Body><s:Fault>
        <faultcode>s:{}</faultcode><faultstring>no</faultstring>
        </s:Fault></s:Body></s:Envelope>""",
    "soap12": """<s:Envelope xmlns:s="http://www.w3.org/2003/05/soap-envelope"><s:Body><s:Fault>
        <s:Code><s:Value>s:{}</s:Value></s:Code>
        </s:Fault></s:Body></s:Envelope>""",
}


def ask(url, *arguments, binding="soap"):
    with zeep.Client(StringIO(WSDL.format(binding=binding))) as client:
        client.create_service("{urn:t}Binding", url).ask(*arguments)


@pytest.mark.parametrize(
    ("binding", "code", "expected"),
    [
        ("soap", "Client", "success"),
        ("soap", "Client.BadId", "success"),
        ("soap12", "Sender", "success"),
        ("soap", "Server", "failure"),
        ("soap12", "Receiver", "failure"),
    ],
)
def test_a_soap_fault_goes_by_whom_it_blames(api, binding, code, expected):
    api.answer(500, FAULTS[binding].format(code), {"Content-Type": "text/xml"})
    error = raised_by(ask, api.url, 1, binding=binding)
    assert (error.code, outcome(error)) == (f"s:{code}", expected)


@pytest.mark.parametrize(
    ("status", "expected"), [(404, "success"), (200, "failure"), (503, "failure")]
)
def test_a_reply_that_is_not_soap_goes_by_its_status(api, status, expected):
    api.answer(status, "no")
    assert outcome(raised_by(ask, api.url, 1)) == expected


def test_a_request_that_zeep_will_not_send_is_ignored(api):
    assert outcome(raised_by(ask, api.url)) == "ignored"
