"""Reads a journal into a result, in the same way for every engine."""
