import subprocess
import sys
import threading

from recloser._runtime.alarm import Alarm


def test_a_sooner_alarm_rings_first_and_a_cancelled_one_never():
    rung, last = [], threading.Event()
    later = Alarm(30, lambda: rung.append("later"))
    assert Alarm(0.05, lambda: rung.append("cancelled")).cancel()
    sooner = Alarm(0.1, last.set)
    assert last.wait(5)
    assert (sooner.cancel(), later.cancel(), rung) == (False, True, [])


def test_one_that_is_slow_to_ring_does_not_hold_up_the_next():
    next_rang, released = threading.Event(), threading.Event()
    Alarm(0, lambda: released.wait(10))
    Alarm(0.01, next_rang.set)
    assert next_rang.wait(5)
    released.set()


def test_it_rings_in_a_forked_process():
    program = """
import os, threading
from recloser._runtime.alarm import Alarm
Alarm(30, int).cancel()
if os.fork() == 0:
    Alarm(0, (rang := threading.Event()).set)
    print(rang.wait(5), flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"
