from accelerate.commands.config import config_args

from accelerate_kt.config.launch_file import ClusterConfig
from accelerate_kt.patching.patch import replace

cluster_config = replace(
    config_args, "ClusterConfig", ClusterConfig, why="A launch file may have a `kt_config:` section.", until="Never."
)
