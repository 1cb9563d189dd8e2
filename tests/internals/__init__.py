"""Unit tests of private parts."""
