"""The startup files, the modules and command outside the package, and the private name of the patch series."""

from pathlib import Path

from setuptools import find_namespace_packages, find_packages, setup
from setuptools.command.build_py import build_py

PATCHES = "accelerate_kt_patches"
START_UP_FILES = {
    "accelerate_kt.pth": "import _accelerate_kt_hook; _accelerate_kt_hook.register()\n",
    "accelerate_kt.start": "_accelerate_kt_hook:register\n",  # PEP 829's successor to code in .pth files
}


class BuildWithStartUpFiles(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel drops build_lib and packs only what lies in install_lib.
        folder = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in START_UP_FILES.items():
            (folder / name).write_text(text, encoding="utf-8")


patch_folders = find_namespace_packages("src/accelerate", exclude=["*__pycache__"])
setup(
    cmdclass={"build_py": BuildWithStartUpFiles},
    entry_points={"console_scripts": ["accelerate-kt = _accelerate_kt_command:main"]},
    py_modules=[file.stem for file in sorted(Path("src").glob("*.py"))],
    package_dir={"": "src", PATCHES: "src/accelerate"},
    packages=[
        *find_packages("src", include=["accelerate_kt*"]),
        PATCHES,
        *(f"{PATCHES}.{folder}" for folder in patch_folders),
    ],
)
