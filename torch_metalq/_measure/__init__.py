"""Everything that measures: speed, memory and quality, with their tables, reports and plots.

A result is a row: a dict that is just what JSON holds. So a stored report gives the same tables
and plots as a fresh run. Four studies have no command, and run as `python -m` of their modules:
`scaling`, `loading`, `streaming` and `eviction`.
"""
