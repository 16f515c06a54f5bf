"""Receives journals, parses them in worker processes, and commits their results."""
