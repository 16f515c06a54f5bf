"""The Python API: `Client`, and a module for each operation that takes more than one request."""
