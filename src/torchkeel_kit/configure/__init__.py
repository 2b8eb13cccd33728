"""The part of `keel_add_library` that is easier in Python. CMake runs it at configure time.

It runs in a build environment, which may lack the kit's dependencies: only a download imports any.
"""
