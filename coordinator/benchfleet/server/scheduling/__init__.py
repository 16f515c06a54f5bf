"""Decides which run goes to which device, and commits those decisions."""
