from accelerate import utils
from accelerate.utils import dataclasses

from accelerate_kt.config.plugin import KTransformersPlugin
from accelerate_kt.patching.patch import add

plugin = add(dataclasses, "KTransformersPlugin", KTransformersPlugin, why="kt-kernel imports it here.", until="Never.")
exported = add(utils, "KTransformersPlugin", KTransformersPlugin, why="Users import it here.", until="Never.")
