"""The command line and the browser workbench."""
