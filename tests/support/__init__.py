"""Models, references, targets and cases that several test files share."""
