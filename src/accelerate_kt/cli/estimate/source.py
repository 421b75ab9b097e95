from accelerate_kt.cli.estimate.shape import build, read_config  # noqa: F401
