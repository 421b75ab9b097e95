from accelerate.utils import imports

from accelerate_kt.patching.patch import Original, around


@around(imports, "is_peft_available", why="peft-kt installs `peft` under another name.", until="peft-kt is gone.")
def is_peft_available(original: Original) -> bool:
    return original() or imports._is_package_available("peft", "peft-kt")
