"""Reads a host's properties and its devices' sensors, and waits for a device to cool."""
