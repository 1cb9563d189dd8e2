"""What stands in for hardware and systems that the tests cannot have."""
