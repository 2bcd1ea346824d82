"""Keep the shop up on several workers, with traffic, to try its dashboard and controls.

python -m examples.serve [--port 8000] [--workers 4] [--minutes 30]
"""

import argparse
import os
import secrets
import socket
import sys
import time
from pathlib import Path

import httpx

from harness.servers import HOST
from harness.signals import exit_on_signal
from harness.traffic import traffic

from .stage import Stage, stage

WELCOME = """
  Shop       {shop}
  Dashboard  {shop}/_breakers
  Token      {token}

Break and mend the recommendations service with the buttons at {service}, or:

  curl -X POST {service}/break
  curl -X POST {service}/mend

See the breakers from another terminal:

  {command} status {shop}

It stops on Ctrl-C, or by itself after {minutes:g} minutes.
"""


def positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"takes a number above 0, not {text}")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, help="the shop's port (default: any free one)")
    parser.add_argument("--workers", type=int, default=4, choices=range(1, 9))
    parser.add_argument("--minutes", type=positive, default=30, help="time limit (default: 30)")
    options = parser.parse_args()
    try:
        socket.create_server((HOST, options.port or 0)).close()
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen on port {options.port}: {error}")
    return options


def welcome(shop: str, service: str, token: str, minutes: float) -> str:
    command = os.path.relpath(Path(sys.executable).with_name("recloser"))  # it may not be on PATH
    return WELCOME.format(shop=shop, service=service, token=token, minutes=minutes, command=command)


def news(running: Stage) -> list[str]:
    """A shop that is being broken on purpose may miss a poll, and the next one catches up."""
    try:
        return running.news()
    except httpx.HTTPError:
        return []


def main() -> None:
    options = parse_arguments()
    token = os.environ.get("RECLOSER_TOKEN") or secrets.token_hex(12)
    print(f"Starting the shop on {options.workers} workers ...", flush=True)
    with (
        stage(workers=options.workers, port=options.port, env={"RECLOSER_TOKEN": token}) as running,
        traffic(*running.visitors(home=2, product=5)) as visits,
    ):
        print(welcome(running.shop.url, running.service.url, token, options.minutes), flush=True)
        end = time.monotonic() + options.minutes * 60
        while time.monotonic() < end:
            time.sleep(0.5)
            visits.clear()  # nobody reads them, and the run may be long
            for change in news(running):
                print(time.strftime("%X"), change, flush=True)
    print("The time is up, and the servers have stopped.")


if __name__ == "__main__":
    with exit_on_signal():
        main()
