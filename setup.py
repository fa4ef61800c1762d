"""Puts recipes/ inside the package when it is built, which pyproject.toml can only do by listing every package."""

from setuptools import find_namespace_packages, setup

SHIPPED = "trainer.recipe.shipped"

setup(packages=[*find_namespace_packages(include=["trainer", "trainer.*"]), SHIPPED], package_dir={SHIPPED: "recipes"})
