"""The node's service: one core behind a Unix socket. `loop.py` drives it, and `session.py` stands for one client."""
