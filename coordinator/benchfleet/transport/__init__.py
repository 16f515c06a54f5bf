"""The connection to a coordinator, the embedded one, and the home."""
