"""The command line. Each command parses its arguments, calls one workflow and prints the result.

Workflows are reached through the lazy attributes of `voxkin`, so that `voxkin --help` does not import NumPy.
"""
