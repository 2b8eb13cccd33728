"""Receipts: named TOML files that say which of a project's kernels to build.

A project lists what can be built in a catalogue (`catalogue`). A receipt chooses from it (`model`).
`selection` joins the two into compilation units, and `generate` writes their sources.
"""
