import sys

import flask
import pytest

from harness.servers import wait_for
from recloser import Registry, Retry
from recloser.flask import Recloser
from recloser.wsgi import CircuitBreakerMiddleware
from tests.core.scenes import calls, fail, settings

CODED = {"call_timeout": 9, "failure_threshold": 9, "shadow": True, "retry": Retry(9)}


@pytest.fixture
def override(monkeypatch):
    def set_variables(name="DEP", /, **values):
        for setting, value in values.items():
            monkeypatch.setenv(f"RECLOSER_BREAKERS__{name}__{setting.upper()}", value)

    return set_variables


def retry(attempts):
    return {"attempts": attempts, "backoff": 0.1, "max_wait": 5}


FORMS = [
    ("call_timeout", 30, ["30", " 30s", "30 S", "30.0", "+30", "30 seconds", '"30s"', "30s\r"]),
    ("call_timeout", 0.5, ["500ms", "500 MS", ".5", "0.5s", "5e-1", "' .5 '"]),
    ("call_timeout", 120, ["2m", "2 min", "1m60s", "1m 60s"]),
    ("call_timeout", 5400, ["1.5h", "1h30m"]),
    ("call_timeout", None, ["off", "OFF", "None", "null", "false", "no"]),
    ("call_timeout", 9, ["", " ", '""']),
    ("failure_rate", 0.5, ["50%", "50 %", ".5", "0.50"]),
    ("failure_rate", 1, ["100%", "1"]),
    ("failure_threshold", 1000, ["1000", " 1000 ", "1_000", "1000.0"]),
    ("failure_threshold", None, ["auto", "Default"]),
    ("critical", True, ["True", "true", "ON", "yes", "1"]),
    ("shadow", False, ["False", "off", "No", "0"]),
    ("retry", retry(3), ["on", "True", "3"]),
    ("retry", retry(1), ["1"]),
    ("retry", None, ["off", "False", "no", "0"]),
    ("ignore", ["KeyError"], ["KeyError"]),
    ("fail_on", ["OSError", "JSONDecodeError"], ["OSError, json.JSONDecodeError"]),
    ("fail_if", "custom", ["operator:not_"]),
]


@pytest.mark.parametrize(
    ("setting", "text", "value"),
    [(setting, text, value) for setting, value, texts in FORMS for text in texts],
)
def test_values_work_as_people_type_them(registry, override, setting, text, value):
    override(**{setting: text})
    registry.register("dep", **CODED)
    assert settings(registry)[setting] == value


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        *(("call_timeout", text) for text in ["0", "-1", "nan", "inf", "2 weeks", "1m30", "1,5"]),
        *(("failure_rate", text) for text in ["50", "150%", "0", "0,5", "half"]),
        *(("failure_threshold", text) for text in ["0", "2.5", "1,000", "1.000", "5s", "true"]),
        ("shadow", "maybe"),
        ("retry", "-1"),
        ("retry", "twice"),
    ],
)
def test_a_bad_value_stops_start_up_with_its_variable(override, setting, text):
    override(**{setting: text})
    with pytest.raises(ValueError, match=f"__DEP__{setting.upper()}: {setting} takes .*, not "):
        Registry()


@pytest.mark.parametrize("text", ["NoSuchError", "no_such.Error", "json.NoSuch", "math.pi", "."])
def test_a_bad_name_to_import_stops_registration(registry, override, text):
    override(ignore=text)
    with pytest.raises(ValueError, match="__DEP__IGNORE: ignore takes"):
        registry.register("dep")


def test_a_name_is_imported_only_when_its_breaker_is_registered(override, monkeypatch):
    override(ignore=f"{__name__}:LateError")
    registry = Registry()
    registry.register("other")
    monkeypatch.setattr(sys.modules[__name__], "LateError", KeyError, raising=False)
    fail(registry.register("dep"), 1, KeyError())
    assert calls(registry) == {"ignored": 1}


def test_a_misspelt_setting_stops_start_up_with_the_nearest(override):
    override(call_timout="2")
    with pytest.raises(ValueError, match=r"__CALL_TIMOUT: .* did you mean 'call_timeout'"):
        Registry()


@pytest.mark.parametrize(
    "variable",
    [
        "RECLOSER_BREAKERS",
        "RECLOSER_BREAKERS__SHADOW",
        "RECLOSER_BREAKERS__DEP_SHADOW",
        "RECLOSER_BREAKERS_DEP__SHADOW",
        "RECLOSER_BREAKER__DEP__SHADOW",
    ],
)
def test_a_malformed_variable_stops_start_up_with_the_form(monkeypatch, variable):
    monkeypatch.setenv(variable, "on")
    with pytest.raises(ValueError, match=f"{variable}: write it as RECLOSER_BREAKERS__<NAME>__"):
        Registry()


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("pay-api.v2", "RECLOSER_BREAKERS__PAY_API_V2__SHADOW"),
        ("pay-api", "RECLOSER_BREAKERS__pay-api__shadow"),
        ("PayApi", "recloser_breakers__payapi__Shadow"),
        ("pay__api", "RECLOSER_BREAKERS__PAY__API__SHADOW"),
    ],
)
def test_a_name_is_matched_in_any_case_and_with_underscores(registry, monkeypatch, name, variable):
    monkeypatch.setenv(variable, "on")
    registry.register(name), registry.register("pay")
    assert [settings(registry, each)["shadow"] for each in registry] == [True, False]


def test_the_environment_beats_the_code_and_configure_beats_both(registry, override):
    override(failure_threshold="2", open_timeout="2m")
    breaker = registry.register("dep", **CODED)
    breaker.configure(open_timeout=5)
    shown = settings(registry)
    assert [shown["call_timeout"], shown["failure_threshold"], shown["open_timeout"]] == [9, 2, 5]


def test_an_override_does_not_hide_a_bad_value_in_the_code(registry, override):
    override(failure_threshold="2")
    with pytest.raises(ValueError, match="failure_threshold takes"):
        registry.register("dep", failure_threshold=0)


def test_turning_the_rate_off_takes_its_window_with_it(registry, override):
    override(failure_rate="off")
    registry.register("dep", failure_rate=0.5, window=5)
    assert (settings(registry)["failure_rate"], settings(registry)["window"]) == (None, 30)


def test_a_contradiction_says_what_was_overridden(registry, override):
    override(call_timeout="1")
    with pytest.raises(ValueError, match=r"slow_call .*RECLOSER_BREAKERS sets call_timeout"):
        registry.register("dep", slow_call=2, call_timeout=5)


def test_an_override_for_nobody_is_reported_once(registry, override, caplog):
    override("SERACH", shadow="on")
    override("SEARCH", shadow="on")
    registry.register("search")
    for _ in range(2):
        CircuitBreakerMiddleware(None, registry)
    [message] = caplog.messages
    assert message.startswith("RECLOSER_BREAKERS__SERACH__* has no effect")
    assert message.endswith("did you mean 'search'?")


def test_a_family_is_configured_by_its_name(registry, override):
    override(max_keys="2", failure_threshold="1")
    family = registry.family("dep")
    for key in range(5):
        fail(family[key])
    assert (len(family), family[4].state) == (2, "open")


def test_max_keys_for_a_plain_breaker_is_refused(registry, override):
    override(max_keys="2")
    with pytest.raises(ValueError, match="max_keys is only for families"):
        registry.register("dep")


def configure_app(registry, breakers):
    app = flask.Flask(__name__)
    app.config["RECLOSER_BREAKERS"] = breakers
    Recloser(registry, app=app)


def test_two_spellings_of_a_name_in_an_apps_configuration_add_up(registry):
    configure_app(registry, {"dep": {"call_timeout": 2}, "DEP": {"SHADOW": "on"}})
    assert (settings(registry)["call_timeout"], settings(registry)["shadow"]) == (2, True)


@pytest.mark.parametrize("family_first", [True, False])
def test_an_apps_configuration_bounds_a_family_made_before_or_after(registry, family_first):
    if family_first:
        registry.family("dep")
    configure_app(registry, {"dep": {"max_keys": 2}})
    family = registry["dep"] if family_first else registry.family("dep")
    for key in range(5):
        family[key]
    assert len(family) == 2


@pytest.mark.parametrize("name", ["pay-api", "Pay.Api", "pay_api"])
@pytest.mark.parametrize("kind", ["register", "family"])
def test_the_code_takes_over_a_declared_breaker_of_its_spelling(registry, kind, name):
    configure_app(registry, {"PAY_API": {"CALL_TIMEOUT": "2s"}})
    declared = registry["pay_api"]
    with pytest.raises(ValueError, match="failure_threshold takes"):
        getattr(registry, kind)(name, failure_threshold=0)
    assert list(registry) == ["pay_api"]
    made = getattr(registry, kind)(name)
    assert (list(registry), made.name, made is declared) == ([name], name, kind == "register")
    assert settings(registry, name)["call_timeout"] == 2
    with pytest.raises(ValueError, match="already registered"):
        getattr(registry, kind)(name)


def test_a_renamed_breaker_is_shared_under_its_new_name(tmp_path):
    first, second = (Registry(f"sqlite:///{tmp_path}/store.db") for _ in range(2))
    try:
        configure_app(first, {"PAY_API": {}})
        assert first["pay_api"].state == "closed"
        first.register("pay-api").force_open()
        new, old = second.register("pay-api"), second.register("pay_api")
        wait_for(lambda: new.state == "open")
        assert old.state == "closed"
    finally:
        first.close(), second.close()


def test_a_plain_timeout_is_taken_for_call_timeout_first(override):
    override(timeout="2")
    with pytest.raises(ValueError, match=r"__TIMEOUT: .* did you mean 'call_timeout'"):
        Registry()


def test_a_typed_duration_of_zero_is_refused_in_a_typists_terms(registry, override):
    message = "call_timeout takes a duration above 0 and up to a year, not '0'"
    with pytest.raises(ValueError, match=message):
        configure_app(registry, {"dep": {"call_timeout": 0}})
    override(call_timeout="0")
    with pytest.raises(ValueError, match=message):
        Registry()


@pytest.mark.parametrize("store", ["hunter2", "mysql://u:hunter2@db", "redis://u:hunter2/@db"])
def test_a_bad_store_names_its_variable_and_not_its_value(registry, monkeypatch, store):
    app = flask.Flask(__name__)
    app.config["RECLOSER_STORE"] = store
    monkeypatch.setenv("RECLOSER_STORE", store)
    for start in (Registry, lambda: Recloser(registry, app=app)):
        with pytest.raises(ValueError, match=r"^RECLOSER_STORE: store ") as caught:
            start()
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("variable", "hint"),
    [
        ("RECLOSER_PRIVAT", "did you mean 'RECLOSER_PRIVATE'?"),
        ("recloser_token", "did you mean 'RECLOSER_TOKEN'?"),
        ("RECLOSER_CALL_TIMEOUT", "'RECLOSER_BREAKERS__<NAME>__<SETTING>'"),
    ],
)
def test_an_unknown_variable_is_reported_without_its_value(monkeypatch, caplog, variable, hint):
    for name in (variable, "RECLOSER_NAMESPACE", "RECLOSER_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    Registry()
    [message] = caplog.messages
    assert message.startswith(f"{variable} in the environment has no effect")
    assert (message.endswith(hint), "hunter2" in message) == (True, False)
