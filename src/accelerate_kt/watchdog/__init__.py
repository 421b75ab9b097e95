"""The watchdog, which stops every rank with the cause when one fails or hangs.

Each rank (`rank.py`) reports what it is doing to a monitor process of its own (`monitor.py`). The monitors compare
notes over their own sockets (`links.py`). Since they end a wait that cannot succeed, the ranks can wait for a slow one
without torch's timeouts (`timeouts.py`).
"""
