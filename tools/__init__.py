"""Tools for maintainers: they check the fork against upstream's releases. They are not installed."""
