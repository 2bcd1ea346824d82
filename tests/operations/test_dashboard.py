import re
import signal
import time

import httpx
import pytest
from playwright.sync_api import expect
from werkzeug.exceptions import BadGateway, NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from harness.servers import wait_for
from recloser import Retry
from recloser.clients import observe
from recloser.testing import ManualClock, renew
from tests.operations.scenes import TOKEN, brown_out, call_unguarded, fail, hang, relapse, succeed

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"></script>'


def visit(page, site, path="/_breakers"):
    page.goto(site.url + path)
    expect(page.locator("#contact")).not_to_have_text("Connecting")


def refresh(page):
    """Saves the wait for the next poll: a tab that comes to the front polls at once."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def row(page, name):
    return page.locator(".breaker", has=page.get_by_text(name, exact=True))


def enter_token(page, token=TOKEN):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def unlock(page, token=TOKEN):
    page.get_by_role("button", name="Unlock controls").click()
    enter_token(page, token)


def give_order(page, label, **fields):
    page.locator(".breaker").get_by_role("button", name=label).click()
    for field, text in fields.items():
        page.get_by_label(field).fill(text)
    page.get_by_role("dialog").get_by_role("button", name=label).click()


def test_the_page_holds_no_data_and_allows_only_its_own_script_and_style(registry, site):
    registry.register("secret-supplier")
    answer = httpx.get(f"{site.url}/_breakers", headers={"Accept": "text/html"})
    assert "secret-supplier" not in answer.text
    assert not re.search("https?://", answer.text)
    policy = dict(
        part.split(" ", 1) for part in answer.headers["Content-Security-Policy"].split("; ")
    )
    for directive in ("default-src", "frame-ancestors", "base-uri", "form-action"):
        assert policy[directive] == "'none'"
    for directive in ("script-src", "style-src"):
        assert re.fullmatch(r"'sha256-[\w+/=]+'", policy[directive])


def test_an_open_breaker_shows_its_whole_story(page, registry, site, clock):
    search = registry.register("search", failure_threshold=2, open_timeout=90, retry=Retry(2))
    with search:
        clock.advance(0.25)
    fail(search, 5)
    visit(page, site)
    expect(page.locator("h1")).to_have_text("search is rejecting calls")
    expect(page.locator("#coverage")).to_have_text(
        re.compile(r"^Covers this process only\. Counting since [\d:]{8} \S+\.$")
    )
    expect(page.locator(".state")).to_have_text("Open")
    expect(page.locator(".note")).to_have_text(re.compile(r"Next probe in 1 min \d+ s · 2 fail"))
    expect(page.get_by_role("img")).to_have_accessible_name(
        "Recent calls: failure 2, rejected 3, success 1"
    )
    for outcome in ("success", "failure", "rejected"):
        expect(page.locator(f"path.{outcome}")).to_be_visible()
    expect(page.locator(".rate")).to_have_text("83.3%")
    expect(page.locator(".p99")).to_have_text("297 ms")
    expect(page.locator(".changes dd")).to_have_text(["Open: 2 failures in a row"])
    expect(page.locator(".settings")).to_be_visible()
    expect(page.locator(".settings dd")).to_contain_text(["2", "90 s", "Exception", "2 attempts"])


def test_the_page_follows_a_change_by_itself(page, registry, site, clock):
    fail(registry.register("search", failure_threshold=1, open_timeout=30))
    visit(page, site)
    clock.advance(30)
    expect(page.locator(".state")).to_have_text("Half-open")


def test_the_countdown_runs_between_polls(page, registry, site):
    fail(registry.register("search", failure_threshold=1, open_timeout=30))
    page.clock.install()
    visit(page, site)
    site.hang()
    page.clock.fast_forward(10_000)
    expect(page.locator(".note")).to_have_text(re.compile(r"Next probe in (20|1\d) s"))


def test_trouble_sorts_first(page, registry, site):
    registry.register("a-healthy")
    fail(registry.register("b-failing"))
    registry.register("c-forced-closed").force_closed()
    fail(registry.family("d-family", failure_threshold=1)["key"])
    registry.register("e-forced-open").force_open()
    fail(registry.register("f-open", failure_threshold=1))
    fail(registry.register("g-critical", failure_threshold=1, critical=True))
    visit(page, site)
    expect(page.locator(".name")).to_have_text(sorted(registry, reverse=True))
    expect(page.locator("#coverage")).to_contain_text("answers 503")
    expect(page.locator("#contact")).to_have_text("Live")


def test_shadow_mode_and_overrides_are_told_apart_from_an_outage(page, registry, site):
    fail(registry.register("trial", failure_threshold=1, shadow=True), 3)
    registry.register("mail").force_open()
    visit(page, site)
    expect(row(page, "trial").locator(".note")).to_contain_text("Would have rejected 2 calls")
    expect(row(page, "trial").locator(".tags")).to_have_text("shadow")
    expect(row(page, "mail").locator(".note")).to_have_text("Forced open until reset")


def test_a_familys_keys_show_only_while_unlocked(page, registry, site):
    hooks = registry.family("hooks", failure_threshold=1)
    succeed(hooks["fine.example"])
    fail(hooks["broken.example"])
    visit(page, site)
    expect(page.locator(".note")).to_have_text("1 key tripped")
    assert "broken.example" not in page.content()
    unlock(page)
    expect(page.locator(".members dt")).to_have_text(["broken.example"])
    page.get_by_role("button", name="Lock", exact=True).click()
    expect(page.get_by_role("button", name="Force open")).to_be_hidden()
    assert "broken.example" not in page.content()


def test_users_text_stays_text(page, registry, site):
    family = registry.family(MARKUP, failure_threshold=1)
    registry.register("__proto__")
    fail(family[MARKUP], text=MARKUP)
    visit(page, site)
    unlock(page)
    give_order(page, "Force open", Reason=MARKUP)
    for place in (".name", ".note", ".last-error", ".members", "#result"):
        expect(page.locator(place).first).to_contain_text(MARKUP)
    expect(row(page, "__proto__")).to_be_visible()
    assert page.locator("img").count() == 0


def test_the_controls_work_under_a_prefix_and_ask_nowhere_else(page, registry, site):
    search = registry.register("a b/c?d#é")
    site.app = DispatcherMiddleware(NotFound(), {"/shop": site.app})
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    visit(page, site, "/shop/_breakers/")
    unlock(page)
    give_order(page, "Force open", Reason="deploy", Duration="5m")
    expect(page.locator(".note")).to_have_text(re.compile(r"open for another [45] min.* · deploy"))
    assert search.state == "open"
    give_order(page, "Force closed")
    expect(page.locator(".note")).to_have_text("Forced closed until reset")
    give_order(page, "Reset")
    expect(page.locator(".note")).to_be_empty()
    assert all(url.startswith(f"{site.url}/shop/_breakers") for url in asked)
    assert TOKEN not in str([asked, page.context.storage_state(), page.evaluate("sessionStorage")])


def test_a_bad_duration_is_explained_and_the_reason_is_kept(page, registry, site):
    search = registry.register("search")
    visit(page, site)
    unlock(page)
    give_order(page, "Force open", Reason="deploy", Duration="soon")
    expect(page.locator("#order-error")).to_contain_text("Duration takes a duration such as")
    expect(page.get_by_label("Reason")).to_have_value("deploy")
    assert search.state == "closed"


def test_without_a_token_on_the_server_no_controls_are_offered(page, registry, publish):
    registry.register("search")
    visit(page, publish(registry, token=None))
    expect(page.locator(".settings")).to_be_visible()
    expect(page.get_by_role("button")).to_have_count(0)


def test_a_wrong_token_is_refused_and_the_public_figures_stay(page, registry, site):
    registry.register("search")
    visit(page, site)
    unlock(page, "wrong")
    expect(page.locator("#token-error")).to_have_text("The server refused that token.")
    expect(row(page, "search")).to_be_visible()
    expect(page.get_by_role("button", name="Force open")).to_be_hidden()


@pytest.mark.parametrize("path", ["/_breakers", "/_breakers/search"])
def test_a_private_page_asks_for_the_token(page, registry, publish, path):
    search = registry.register("search")
    visit(page, publish(registry, token="pässwörd✓", private=True), path)
    expect(page.locator("h1")).to_have_text("This status is private")
    enter_token(page, "wrong")
    expect(page.locator("#token-error")).to_be_visible()
    enter_token(page, "pässwörd✓")
    give_order(page, "Force open")
    expect(page.locator(".state")).to_have_text("Open")
    assert search.state == "open"
    page.get_by_role("button", name="Lock", exact=True).click()
    expect(page.locator("h1")).to_have_text("This status is private")
    expect(page.locator(".breaker")).to_have_count(0)


def test_updates_take_neither_focus_nor_typed_text(page, registry, site):
    first, last = registry.register("first"), registry.register("last")
    visit(page, site)
    summary = row(page, "last").locator("summary")
    summary.click()
    for change, order in (
        (last.force_open, ["last", "first"]),
        (last.reset, ["first", "last"]),
    ):
        change()
        refresh(page)
        expect(page.locator(".name")).to_have_text(order)
        expect(summary).to_be_focused()

    unlock(page)
    page.get_by_role("button", name="Force open").click()
    page.keyboard.type("half a sen")
    first.force_open()
    refresh(page)
    expect(row(page, "first").locator(".state")).to_have_text("Open")
    page.keyboard.type("tence")
    expect(page.get_by_label("Reason")).to_have_value("half a sentence")


def test_lost_contact_is_announced_until_the_server_is_back(page, registry, site):
    registry.register("search")
    visit(page, site)
    app, site.app = site.app, BadGateway()
    refresh(page)
    expect(page.locator("#lost")).to_contain_text("Lost contact. The server answered 502")
    expect(row(page, "search")).to_be_visible()
    site.app = app
    expect(page.locator("#lost")).to_be_hidden()
    site.stop()
    refresh(page)
    expect(page.locator("#lost")).to_contain_text("The server does not answer")


def test_a_server_that_hangs_counts_as_lost(page, site):
    visit(page, site)
    site.hang()
    refresh(page)
    expect(page.locator("#lost")).to_contain_text("The server does not answer")


def test_a_store_that_is_down_is_announced_and_so_is_an_order_it_kept(page, storeless, publish):
    visit(page, publish(storeless))
    expect(page.locator("#unshared")).to_contain_text("The redis store cannot be used")
    expect(page.locator("#reach")).to_contain_text("some may be missing")
    unlock(page)
    give_order(page, "Force open")
    expect(page.locator("#result.bad")).to_contain_text("It did not reach the other workers")


def test_with_no_breakers_it_says_so_in_light_and_dark(page, site):
    visit(page, site)
    expect(page.locator("h1")).to_have_text("No breakers yet")
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 246, 243)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 20, 23)")


def test_two_hundred_breakers_fit_a_phone_and_can_be_filtered(page, registry, site):
    for number in range(199):
        succeed(registry.register(f"service-{number}"))
    fail(registry.register("x" * 200, failure_threshold=1), text="y" * 200)
    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, site)
    expect(page.locator(".breaker")).to_have_count(200)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.locator("#breakers").evaluate("list => list.scrollWidth <= list.clientWidth")
    page.get_by_label("Filter by name").fill(" Service-198")
    expect(page.locator(".name:visible")).to_have_text(["service-198"])


def test_a_family_with_tripped_keys_does_not_show_as_closed(page, registry, site):
    hooks = registry.family("hooks", failure_threshold=1)
    succeed(hooks["fine.example"])
    visit(page, site)
    expect(state := page.locator(".state")).to_have_text("Closed")
    green = state.evaluate("badge => getComputedStyle(badge).color")
    fail(hooks["broken.example"])
    refresh(page)
    expect(state).to_have_text("1 tripped")
    expect(state).not_to_have_css("color", green)
    assert state.bounding_box()["width"] <= 104  # its column
    hooks.force_open()
    refresh(page)
    expect(state).to_have_text("Open")


def test_opening_a_shadow_breaker_warns_before_and_after(page, registry, site):
    fail(registry.register("trial", failure_threshold=1, shadow=True))
    visit(page, site)
    unlock(page)
    give_order(page, "Force open")
    expect(page.locator("#order-effect")).to_have_text(re.compile("^Nothing will be rejected"))
    expect(page.locator("#result.bad")).to_contain_text("Nothing is rejected")


def test_an_outage_shows_its_start_and_folds_its_probes(page, registry, site, clock):
    fail(search := registry.register("search", failure_threshold=1, open_timeout=10))
    for _ in range(30):
        clock.advance(10)
        fail(search)
    visit(page, site)
    expect(page.locator(".changes dd")).to_have_text(["Open: 30 probes failed", "Open: 1 failure"])
    began = page.locator(".changes dt").last.text_content()
    expect(page.locator(".story")).to_have_text(
        f"Since {began} · OSError · Callers get a fallback or a 503 at once"
    )
    expect(page.locator(".axis span")).to_have_text(
        [f"\N{MINUS SIGN}{minutes} min" for minutes in (3, 2, 1)] + ["now"]
    )


def test_a_hang_a_limit_and_a_ramp_are_trouble(page, registry, site, clock):
    mail, search = registry.register("mail"), registry.register("search", max_concurrency=1)
    with hang(mail, 3), hang(search):
        clock.advance(40)
        visit(page, site)
        expect(page).to_have_title(re.compile("^mail has calls that hang"))
        expect(row(page, "mail")).to_contain_text("3 calls in flight, the oldest for 4")
        relapse(registry.register("stock"), clock)
        fail(search)
        refresh(page)
        expect(page.locator(".state")).to_have_text(["Limiting", "Ramping", "Hanging"])
        expect(page.locator("h1")).to_have_text(
            "search is limiting calls; stock is coming back gradually; 1 more in trouble"
        )
        expect(row(page, "search")).to_contain_text("Limited to 1 call at a time: that is its max")
        expect(row(page, "search")).to_contain_text("It lifts after 10 s with no refusal")
        expect(row(page, "stock")).to_contain_text("10% of calls go through, and all in")


def test_a_shadow_breaker_only_would_limit_or_ramp(page, registry, site, clock):
    relapse(registry.register("stock", shadow=True), clock)
    with hang(registry.register("search", shadow=True, max_concurrency=1), 2):
        visit(page, site)
        expect(row(page, "search")).to_contain_text("Would be limited to 1 call at a time")
        expect(row(page, "stock")).to_contain_text("10% of calls would go through")


def test_the_headline_and_the_tab_tell_of_failures_behind_closed_circuits(page, registry, site):
    brown_out(registry.register("search", failure_threshold=5))
    (mail := registry.register("mail")).force_closed()
    fail(mail, 10)
    visit(page, site)
    wrong = "mail is failing 100% of calls while forced closed; search is failing 66.7% of calls"
    expect(page.locator("h1")).to_have_text(wrong)
    expect(page).to_have_title(f"{wrong} · Recloser")


def test_one_that_is_rejecting_sorts_before_an_idle_or_a_shadow_one(page, registry, site, clock):
    fail(registry.register("b-idle", failure_threshold=1, open_timeout=1, critical=True))
    clock.advance(60)
    fail(registry.register("a-shadow", failure_threshold=1, shadow=True, critical=True), 2)
    fail(registry.register("c-rejecting", failure_threshold=1), 2)
    visit(page, site)
    expect(page.locator(".name")).to_have_text(["c-rejecting", "b-idle", "a-shadow"])


@pytest.mark.parametrize("ending", ["time", "reset", "restart"])
def test_the_banner_is_dated_and_goes_with_its_override(page, registry, site, clock, ending):
    search = registry.register("search")
    visit(page, site)
    unlock(page)
    give_order(page, "Force open", Duration="1m")
    expect(page.locator(".state")).to_have_text("Open")
    expect(page.locator("#result")).to_be_visible()
    expect(page.locator("#result")).to_contain_text(re.compile(r"was forced open at \d\d:\d\d"))
    endings = {"time": lambda: clock.advance(60), "reset": search.reset}
    endings.get(ending, lambda: renew(registry))()
    refresh(page)
    expect(page.locator("#result")).to_be_hidden()


def test_lock_takes_effect_while_contact_is_lost(page, registry, publish):
    registry.register("supplier")
    visit(page, site := publish(registry, private=True))
    enter_token(page)
    give_order(page, "Force open")
    expect(page.locator(".state")).to_have_text("Open")
    site.app = BadGateway()
    refresh(page)
    expect(page.locator("#lost")).to_be_visible()
    page.get_by_role("button", name="Lock", exact=True).click()
    assert "supplier" not in page.content()


def test_every_tripped_key_is_listed_and_the_filter_finds_one(page, registry, site):
    hooks = registry.family("hooks", failure_threshold=1)
    registry.register("mail").force_open()
    for number in range(60):
        fail(hooks[f"customer-{number}"])
    visit(page, site)
    unlock(page)
    expect(page.locator(".members dt")).to_have_count(60)
    page.get_by_label("Filter by name").fill("Customer-57")
    expect(page.locator(".members dt:visible")).to_have_text(["customer-57"])
    expect(page.locator(".name:visible")).to_have_text(["hooks"])


def test_the_dialog_and_the_answer_warn_of_the_health_check_and_a_restart(page, registry, site):
    registry.register("payments", critical=True)
    visit(page, site)
    unlock(page)
    give_order(page, "Force open")
    for place in ("#order-effect", "#result"):
        expect(page.locator(place)).to_contain_text(re.compile("503.*health check.*A restart"))


def test_a_slow_answer_leaves_the_next_dialog_alone(page, registry, site):
    registry.register("search")
    visit(page, site)
    unlock(page)
    held = []
    page.route("**/_breakers/search", lambda request: held.append(request))
    with page.expect_request("**/_breakers/search"):
        give_order(page, "Force open")
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Force closed").click()
    page.get_by_label("Reason").fill("second thoughts")
    held[0].continue_()
    expect(page.locator("#result")).to_contain_text("search was forced open")
    expect(page.get_by_role("dialog").get_by_role("button", name="Force closed")).to_be_enabled()
    expect(page.get_by_label("Reason")).to_have_value("second thoughts")


def test_on_a_phone_the_hint_is_whole_and_the_banner_hides_no_focus(page, registry, site):
    for number in range(12):
        registry.register(f"service-{number}")
    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, site)
    unlock(page)
    page.locator("summary").first.click()
    page.get_by_role("button", name="Force open").click()
    hint = page.get_by_text("Left empty, it holds until reset")
    expect(hint).to_be_in_viewport(ratio=1)
    assert hint.evaluate("hint => hint.scrollWidth <= hint.clientWidth")
    page.keyboard.press("Enter")
    expect(page.locator("#result")).to_be_visible()
    page.locator("summary").last.focus()
    for _ in range(10):
        page.keyboard.press("Shift+Tab")
        banner = page.locator("#result").bounding_box()
        assert page.locator(":focus").bounding_box()["y"] >= banner["y"] + banner["height"]


def test_unguarded_addresses_show_only_while_it_is_unlocked(page, registry, site):
    visit(page, site)
    expect(page.locator("#unguarded")).to_be_hidden()
    with observe(registry):
        call_unguarded("https://api.stripe.com/secret", 200, 500)
    expect(page.locator("#unguarded")).to_contain_text("2 calls had no breaker. Unlock the page")
    assert "stripe.com" not in page.content()
    unlock(page)
    line = 'guard("https://api.stripe.com", registry.register("stripe"))'
    expect(page.locator("#addresses code")).to_have_text(line)
    expect(page.locator("#addresses .usage")).to_contain_text("2 calls, 1 failed")
    page.get_by_role("button", name="Lock").click()
    assert "stripe.com" not in page.content()


def test_two_hangs_are_two_incidents_the_morning_after(page, registry, site, clock):
    search = registry.register("search")
    for seconds in (70, 130):
        with hang(search, 3):
            clock.advance(seconds)
        clock.advance(3600)
    fail(registry.family("hooks", failure_threshold=1)[MARKUP], 3)
    visit(page, site)
    expect(page.locator("#incident-list .length")).to_have_text(
        ["Still going on", re.compile("Lasted 2 min 10 s"), re.compile("Lasted 1 min 10 s")]
    )
    expect(page.locator(".toll").first).to_have_text("1 call failed, 2 refused · OSError")
    expect(page.locator("#reach")).to_contain_text("The record is complete since")
    assert "Closed from the start" not in page.locator("main").text_content()
    expect(page.locator(".particulars dd")).to_have_count(0)
    unlock(page)
    expect(page.locator(".particulars").first).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    page.get_by_role("button", name="Lock", exact=True).click()
    expect(page.locator(".particulars dd")).to_have_count(0)


def test_with_the_token_a_row_shows_its_operations(page, registry, site, clock):
    search = registry.register("search")
    search.call(clock.advance, 2)
    fail(search)
    visit(page, site)
    expect(page.locator(".operations")).to_be_hidden()
    unlock(page)
    expect(page.locator(".operations tbody tr")).to_have_text(
        [re.compile(r"scenes.fail \(failing\)01"), re.compile("ManualClock.advance102 s2 s")]
    )


def test_settings_are_changed_and_lifted_from_the_page(page, registry, site):
    search = registry.register("search", slow_call=1)
    visit(page, site)
    unlock(page)
    page.get_by_role("button", name="Change settings").click()
    expect(warning := page.get_by_text("will run on another thread")).to_be_hidden()
    page.get_by_label("call_timeout").fill("500 ms")
    expect(warning).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.locator("#order-error")).to_contain_text("slow_call (1 s) must be shorter")
    page.get_by_label("Other settings").fill("slow_call = off max_concurrency: 10,")
    page.keyboard.press("Enter")
    expect(page.locator(".configured")).to_contain_text("max_concurrency 10, call_timeout 500 ms")
    assert search.status(detail=True)["settings"]["slow_call"] is None
    give_order(page, "Lift settings")
    expect(page.locator(".configured")).to_be_empty()
    assert search.status(detail=True)["settings"]["slow_call"] == 1


def test_the_banner_of_an_order_that_redis_missed_goes_at_a_reset_elsewhere(
    page, workers, redis_server, publish
):
    here, there = (workers(redis_server.url, host=name) for name in ("here", "there"))
    here.register("search").status()
    search = there.register("search")
    visit(page, publish(here))
    unlock(page)
    redis_server.process.send_signal(signal.SIGSTOP)
    give_order(page, "Force open")
    expect(page.locator("#result")).to_contain_text("It did not reach the other workers")
    expect(page.locator(".state")).to_have_text("Open")
    expect(page.locator("#result")).to_be_visible()
    redis_server.process.send_signal(signal.SIGCONT)
    wait_for(lambda: search.state == "open")
    search.reset()
    expect(page.locator("#result")).to_be_hidden()


def test_a_recovered_breaker_has_no_red_figure(page, registry, site):
    brown_out(search := registry.register("search", failure_threshold=5))
    visit(page, site)
    expect(page.locator(".breaker")).to_have_attribute("data-failing", "true")
    search.reset()
    refresh(page)
    expect(page.locator(".breaker")).to_have_attribute("data-failing", "false")
    expect(page.locator(".length")).to_have_text("Recovering")


def test_the_small_words_are_true(page, registry, site, clock):
    fail(mail := registry.register("mail", critical=True))
    mail.force_open()
    fail(registry.register("trial", failure_threshold=1, shadow=True))
    fail(search := registry.register("search", failure_threshold=1, open_timeout=1))
    registry.register("well")
    clock.advance(1)
    with hang(search):
        visit(page, site)
        expect(row(page, "search").locator(".note")).to_contain_text("A probe is running")
    expect(row(page, "mail").locator(".story")).to_have_text(
        re.compile(r"^Since [\d:]{8} [A-Z]\S+ · Callers get")  # a zone, and no old error
    )
    expect(row(page, "trial")).to_have_attribute("data-state", "troubled")
    for wanted, names in {"Critical": ["mail"], "closed": ["well"]}.items():
        page.get_by_label("Filter by name").fill(wanted)
        expect(page.locator(".name:visible")).to_have_text(names)
    page.get_by_label("Filter by name").fill("open")
    expect(row(page, "mail")).to_be_visible()
    expect(row(page, "well")).to_be_hidden()


def test_a_wrong_name_is_not_lost_contact(page, registry, publish):
    registry.register("search")
    visit(page, publish(registry, private=True), "/_breakers/serch")
    enter_token(page)
    expect(page.locator("h1")).to_have_text("No breaker is registered as 'serch'.")
    expect(page.locator("#lost")).to_be_hidden()


@pytest.mark.parametrize("trouble", ["hanging", "keys"])
def test_every_hosts_page_tells_of_one_hosts_trouble(page, workers, redis_server, publish, trouble):
    ahead = ManualClock()
    sick = workers(redis_server.url, host="web-0", clock=lambda: time.monotonic() + ahead())
    others = [workers(redis_server.url, host=f"web-{number}") for number in (1, 2)]
    hooks, *_ = (each.family("hooks", failure_threshold=1) for each in (sick, *others))
    with hang(hooks["slow"], 1 if trouble == "hanging" else 0):
        ahead.advance(6)
        fail(hooks["broken"], 1 if trouble == "keys" else 0)
        words = "has calls that hang" if trouble == "hanging" else "has tripped keys"
        for registry in others:
            wait_for(lambda: registry["hooks"].status()["trouble_since"])  # noqa: B023
            visit(page, publish(registry))
            expect(page.locator("h1")).to_have_text(f"hooks {words} on 1 other host")
            assert "web-0" not in page.content()
        unlock(page)
        expect(page.locator(".note")).to_contain_text("on 1 other host (web-0)")
