"""The commands and their options."""

import json
import sys

import click

from .._breaker.reporting.status import Document
from .._registry import config
from ._display import keep_showing, new_console, notes_on, notes_on_settings, report
from ._errors import CommandError, Exit, printable
from ._incidents import incident_list
from ._remote import Remote

_EXIT_OF_STATUS = {"ok": Exit.OK, "degraded": Exit.DEGRADED, "down": Exit.DOWN}


def duration(text: str) -> float:
    return config.seconds("it", str(text))


_timeout = click.option(
    "--timeout", type=duration, default="5s", show_default=True, help="The wait for an answer."
)


def _with_password(_context: object, _option: object, user: str | None) -> str | None:
    if not user or ":" in user:
        return user
    return f"{user}:{click.prompt('Password', hide_input=True, err=True)}"


def _not_empty(_context: object, _argument: object, name: str) -> str:
    if not name:
        raise click.BadParameter("it is empty", param_hint="NAME")
    return name


_name = click.argument("name", callback=_not_empty)
_user = click.option(
    "--user",
    "-u",
    metavar="USER[:PASSWORD]",
    callback=_with_password,
    help="For a proxy that asks for Basic auth.",
)
_reason = click.option("--reason", "-r", help="Why, for the log and the other operators.")
_json = click.option("--json", "as_json", is_flag=True, help="Print the server's answer as JSON.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="recloser")
def main() -> None:
    """See and control the circuit breakers of a running app.

    URL is the app's, such as localhost:8000, or its status route's. The token is taken from
    RECLOSER_TOKEN.

    \b
    Exit codes:
      0  done; for status, it is ok        4  no answer, or not Recloser's
      1  status is degraded                5  token missing or refused
      2  a mistake in the command          6  no such breaker
      3  status is down                    7  the order reached one worker only
    """


@main.command()
@click.argument("url")
@click.argument("name", required=False)
@_json
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option(
    "--interval", type=duration, default="1s", show_default=True, help="How often, with --watch."
)
@_timeout
@_user
def status(
    url: str,
    name: str | None,
    as_json: bool,
    watch: bool,
    interval: float,
    timeout: float,
    user: str | None,
) -> None:
    """Show every breaker, trouble first, or the one named."""
    remote = Remote(url, timeout, user, detail=not as_json)
    name = name or remote.name
    if watch:
        keep_showing(lambda: remote.read(name), interval, as_json=as_json)
        return
    document = remote.read(name)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        new_console().print(report(document))
    sys.exit(_EXIT_OF_STATUS.get(document["status"], Exit.DEGRADED))


@main.command()
@click.argument("url")
@click.argument("name", required=False)
@_json
@_timeout
@_user
def incidents(url: str, name: str | None, as_json: bool, timeout: float, user: str | None) -> None:
    """List the incidents of every breaker, or of the one named, latest first."""
    remote = Remote(url, timeout, user, detail=True)
    document = remote.read(name or remote.name)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        new_console().print(incident_list(document))


@main.command()
@click.argument("url")
@_name
@click.argument("settings", nargs=-1, metavar="SETTING=VALUE...")
@click.option("--lift", is_flag=True, help="Go back to the app's own settings.")
@click.option("--duration", "--for", "-d", type=duration, help="How long. Left out, an hour.")
@_reason
@_json
@_timeout
@_user
def configure(
    url: str,
    name: str,
    settings: tuple[str, ...],
    lift: bool,
    as_json: bool,
    timeout: float,
    user: str | None,
    **fields: object,
) -> None:
    """Change settings in every worker for a while, as in call_timeout=2s."""
    if lift == bool(settings):
        raise click.UsageError("Give either settings, such as call_timeout=2s, or --lift.")
    for setting in settings:
        if "=" not in setting:
            raise click.UsageError(f"Write each setting as in call_timeout=2s, not {setting!r}.")
    values = dict(setting.split("=", 1) for setting in settings)
    if len(values) < len(settings):
        raise click.UsageError("Give each setting once.")
    order = {"action": "configure", "settings": values, **fields}
    answer = Remote(url, timeout, user).order(name, order)
    outcome = "; ".join(notes_on_settings(answer)) or "back on its own settings"
    _tell(answer, f"{name} is {outcome}.", as_json=as_json)


def _tell(answer: Document, outcome: str, *, as_json: bool) -> None:
    """Print what came of an order."""
    click.echo(json.dumps(answer, indent=2) if as_json else printable(outcome))
    if not answer["shared"] and answer["store"]["kind"] != "memory":
        raise CommandError(Exit.NOT_SHARED, answer["detail"])
    if not as_json:
        click.echo(printable(answer["detail"]))


def _add_order(action: str, summary: str, *, lasts: bool) -> None:
    @click.argument("url")
    @_name
    @_reason
    @_json
    @_timeout
    @_user
    def command(
        url: str, name: str, as_json: bool, timeout: float, user: str | None, **fields: object
    ) -> None:
        answer = Remote(url, timeout, user).order(name, {"action": action, **fields})
        state = notes_on(answer)[0] if answer["override"] else answer["state"]
        _tell(answer, f"{name} is {state}.", as_json=as_json)

    if lasts:
        described = "How long, such as 30s or 5m. Left out, until reset."
        click.option("--duration", "--for", "-d", type=duration, help=described)(command)
    main.command(action, help=summary)(command)


_add_order("open", "Force a breaker open: reject every call.", lasts=True)
_add_order("close", "Force a breaker closed: let calls through, however they end.", lasts=True)
_add_order("reset", "Lift an override, close, and forget past failures.", lasts=False)
