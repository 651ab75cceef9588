"""Installs `base/` as the package `prefixattn`, and the other top-level folders inside it. See pyproject.toml."""

from pathlib import Path

from setuptools import setup

FOLDERS = ["bench", "cache", "cli", "integrations", "kernels", "model", "ops", "reference", "replay"]
PACKAGES = {"prefixattn": "base"} | {
    ".".join(["prefixattn", *source.parent.parts]): source.parent.as_posix()
    for folder in FOLDERS
    for source in sorted(Path(folder).rglob("*.py"))
}

setup(
    packages=list(PACKAGES), package_dir=PACKAGES, package_data={"": ["py.typed", "*.txt"]}, include_package_data=False
)
