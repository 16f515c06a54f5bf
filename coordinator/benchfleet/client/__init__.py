"""The connection to a coordinator, embedded or remote, and the API on top of it."""
