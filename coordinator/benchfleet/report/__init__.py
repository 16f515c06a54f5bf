"""Renders results as terminal text, Markdown, JUnit XML and HTML."""
