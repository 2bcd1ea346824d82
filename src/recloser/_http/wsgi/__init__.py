"""The decisions of this package, carried out in WSGI's terms."""
