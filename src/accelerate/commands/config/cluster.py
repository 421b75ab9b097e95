"""Adds the KT questions to `accelerate config`."""

from accelerate.commands.config import cluster

from accelerate_kt.cli.config import ask_for_kt_config
from accelerate_kt.config.launch_file import ClusterConfig
from accelerate_kt.patching.patch import Original, around


@around(cluster, "get_cluster_input", why="`accelerate config` should ask about KT.", until="Never.")
def get_cluster_input(original: Original) -> ClusterConfig:
    config = original()
    config.kt_config = ask_for_kt_config(config.distributed_type)
    return config
