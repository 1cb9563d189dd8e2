"""Settings, files, text and the native build.

setup.py loads this package on its own, so it imports nothing else from torch_metalq.
"""
