"""Metrics for an app that has its own: `recloser.metrics.prometheus` and `.otel`."""
