"""One module per command, named after it, with a function `run_command(args, flags)` that returns the exit status.

To add a command, add its module here and declare its arguments in `workbench.cli.parser`.
"""
