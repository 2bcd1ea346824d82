"""The decisions of this package, carried out in ASGI's terms."""
