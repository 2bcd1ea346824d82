"""SQLAlchemy engines."""
