"""The dashboard and the command behind a real nginx, with a prefix and Basic auth."""

import os
from contextlib import ExitStack

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from harness.servers import HOST, Server, free_port
from recloser import cli
from tests.operations.scenes import TOKEN
from tests.operations.test_dashboard import enter_token, give_order

pytestmark = pytest.mark.slow

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen {host}:{port};
        location /shop/ {{
            auth_basic staff;
            auth_basic_user_file users;
            proxy_pass {app}/;
        }}
    }}
}}
"""


@pytest.fixture
def behind_nginx(program, tmp_path):
    """Gives the app's URL through the proxy."""
    with ExitStack() as stack:

        def start(site):
            port, file = free_port(), tmp_path / "nginx.conf"
            user = "user root;" if os.getuid() == 0 else ""  # or it gives the directory away
            file.write_text(user + CONFIGURATION.format(host=HOST, port=port, app=site.url))
            (tmp_path / "users").write_text("ada:{PLAIN}lovelace\n")
            command = [program("nginx"), "-e", "stderr", "-p", str(tmp_path), "-c", str(file)]
            return stack.enter_context(Server(command, port, {}, tmp_path).running()).url + "/shop"

        yield start


@pytest.mark.parametrize("private", [False, True], ids=["public", "private"])
def test_the_controls_work(browser, registry, publish, behind_nginx, private):
    search = registry.register("search é")
    url = behind_nginx(publish(registry, private=private))
    with browser.new_context() as context:
        # A login in the URL is given once and then remembered, as one that a person types is.
        page = context.new_page()
        page.goto(url.replace("//", "//ada:lovelace@") + "/_breakers")
        if not private:
            page.get_by_role("button", name="Unlock controls").click()
        enter_token(page, "wrong")
        expect(page.locator("#token-error")).to_have_text("The server refused that token.")
        enter_token(page)
        give_order(page, "Force open")
        expect(page.locator(".state")).to_have_text("Open")
    assert search.state == "open"


def test_the_command_works(registry, publish, behind_nginx):
    search = registry.register("search")
    url = behind_nginx(publish(registry, private=True))

    def run(*words, token=TOKEN, typed=None):
        return CliRunner(env={"RECLOSER_TOKEN": token}).invoke(cli.main, words, input=typed)

    for result, complaint in (
        (run("status", url), "If it wants a login, give --user"),
        (run("status", url, "-u", "ada:byron"), "Check --user"),
        (run("status", url, "-u", "ada:lovelace", token="wrong"), "refused the token"),
    ):
        assert (result.exit_code, complaint in result.output) == (5, True)
    assert run("open", url, "search", "--user", "ada", typed="lovelace\n").exit_code == 0
    assert search.state == "open"
