"""Building and installing, and the tests of the doubles themselves."""
