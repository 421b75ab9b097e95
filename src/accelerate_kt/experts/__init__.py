"""Private: finding routed experts, keeping them on the host and running them."""
