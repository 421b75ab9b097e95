"""The KT settings: their table, the plugin that carries them, and the launch file. All of it is private."""
