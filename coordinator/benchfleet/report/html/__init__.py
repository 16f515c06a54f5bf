"""The HTML report, and the components that the dashboard shares with it."""
