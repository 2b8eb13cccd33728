def pytest_ignore_collect(collection_path):
    """pytest passes over any folder called `build`, and this one holds tests."""
    return False if collection_path.name == "build" else None
