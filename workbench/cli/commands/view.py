"""`stagescope view`: serve the workbench."""

from argparse import Namespace

from engine.options.flags import canonicalize_flags
from workbench.cli.arguments import Flags
from workbench.server.app import serve
from workbench.server.auth import Access
from workbench.server.token_store import get_token


def run_command(args: Namespace, flags: Flags) -> int:
    access = Access.parse(args.host, args.prefix, get_token())
    return serve(args.paths, canonicalize_flags(flags), args.port, access, open_browser=not args.no_browser)
