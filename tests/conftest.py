import json
from types import SimpleNamespace

import pytest

from workbench.cli.main import main


@pytest.fixture(scope="session", autouse=True)
def isolate_user_state(tmp_path_factory):
    """Keep the server's token file out of the real home directory, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("STAGESCOPE_TOKEN", raising=False)
        yield


@pytest.fixture
def stagescope(capsys):
    """Return a function that runs the CLI in this process and returns its status and output."""

    def run_cli(*arguments):
        status = main([str(word) for word in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=json.loads(out) if out.startswith("{") else None)

    return run_cli
