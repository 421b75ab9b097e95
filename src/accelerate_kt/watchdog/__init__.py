"""The watchdog, which stops every rank with the cause when one fails or hangs."""
