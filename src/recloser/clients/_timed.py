"""The pools, connections and other parts under guarded clients, which obey a call's deadline.

They are told from other objects of their classes so that an unguarded client, used from a hook or
a listener in the middle of a guarded call, keeps its own timeouts.
"""

from .._runtime.hooks import Method, Table, hook

timed: Table[bool] = Table()


def time_part(part: object, releases: str, **wrappers: Method) -> None:
    """Have each named method of this part go through its wrapper, whose `found` is always True."""
    for name, wrapper in wrappers.items():
        hook(type(part), name, wrapper, timed.get, releases)
    if not timed.get(part):
        timed[part] = True
