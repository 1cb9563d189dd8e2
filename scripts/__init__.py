"""Tools for developers. They are no part of the installed package."""
