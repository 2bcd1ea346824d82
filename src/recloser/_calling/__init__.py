"""The ways to make a call: functions, generators and blocks, with retries and timeouts."""
