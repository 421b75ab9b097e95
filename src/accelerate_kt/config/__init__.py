"""Private: the KT settings, and the plugin that carries them."""
