import os
from pathlib import Path

# The audit's fixtures are built with `gcc`, some as they are collected.
os.environ["PATH"] = f"{Path(__file__).parents[1] / 'support/bin'}{os.pathsep}{os.environ['PATH']}"


def pytest_ignore_collect(collection_path):
    """pytest passes over any folder called `build`, and this one holds tests."""
    return False if collection_path.name == "build" else None
