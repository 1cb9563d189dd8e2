"""Records a decoding step once, and replays it with no Python. Nothing here knows transformers.

    recorder -> tape -> graph -> rules -> arena -> step

docs/internals.md follows a token through these.
"""
