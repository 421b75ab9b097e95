from accelerate_kt.cli.export.command import export  # noqa: F401
