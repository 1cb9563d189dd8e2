"""The recorder, its rules and the arena, on functions that are not models."""
