"""Settings, files, text and the native build.

setup.py imports the native build when torch is the only dependency installed.
"""
