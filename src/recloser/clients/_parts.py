"""Marks the parts of guarded clients, such as pools and connections, that obey a call's deadline.

Hooks act only on marked objects. An unguarded client therefore keeps its own timeouts, even when
a hook or a listener uses it in the middle of a guarded call.
"""

from .._runtime.hooks import Method, Table, hook

hooked_parts: Table[bool] = Table()


def hook_part(part: object, releases: str, **wrappers: Method) -> None:
    """Mark this part, and hook each named method. The wrappers get True as `found`."""
    for name, wrapper in wrappers.items():
        hook(type(part), name, wrapper, hooked_parts.get, releases)
    if not hooked_parts.get(part):
        hooked_parts[part] = True
