"""The Python API: `Client`, and a module for each group of operations. The CLI and the dashboard are built on it."""
