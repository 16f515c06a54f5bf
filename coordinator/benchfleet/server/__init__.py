"""The coordinator: bus loop, scheduler and access."""
