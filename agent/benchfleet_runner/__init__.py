"""The measuring process. It imports nothing else of benchfleet, so that any interpreter can host it."""
