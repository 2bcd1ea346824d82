"""Servers' pools of threads and their queues, and the table that workers share."""
