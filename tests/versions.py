"""For tests of what differs between the releases of a library that Recloser allows."""

from importlib.metadata import version

from packaging.version import Version


def is_before(library, release):
    return Version(version(library)) < Version(release)
