"""Helpers that the coordinator and the agent share, and that are no part of the protocol."""
