"""The part of `keel_add_library` that is easier in Python. CMake runs it at configure time.

Under `pip install .` it has only the project's `build-system.requires`. So it imports filelock and
msgspec, and the clients of an index or a channel only for a download.
"""
