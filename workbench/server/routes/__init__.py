"""The HTTP routes that the browser's scripts call."""
