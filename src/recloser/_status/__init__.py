"""The status route: its document, controls, metrics and dashboard."""
