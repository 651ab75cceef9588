"""Installs the top-level folders as the namespace package `prefixattn`. The rest is in pyproject.toml."""

from setuptools import setup

FOLDERS = ["bench", "cache", "cli", "integrations", "kernels", "model", "ops", "reference", "replay"]
PACKAGES = {f"prefixattn.{folder}": folder for folder in FOLDERS}

setup(packages=list(PACKAGES), package_dir=PACKAGES, package_data={"": ["py.typed", "*.txt"]})
