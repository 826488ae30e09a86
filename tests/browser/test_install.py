"""Installed outside the checkout, the workbench serves every page from its own files."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.paths import ROOT


def run_subprocess(*arguments, cwd=None):
    subprocess.run(arguments, check=True, cwd=cwd, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_serves_pages(create_driver, tmp_path, source, start_server):
    source_copy, venv_directory = tmp_path / "copy", tmp_path / "env"
    shutil.copytree(ROOT, source_copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    if source == "wheel":
        run_subprocess(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source_copy)
        target = next(source_copy.glob("dist/*.whl"))
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
            run_subprocess("git", *arguments, cwd=source_copy)
        target = f"git+{source_copy.as_uri()}"
    venv.create(venv_directory)
    # The dependencies come from this environment; the .pth file that points to the checkout is not processed.
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": venv_directory}))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-index"]
    run_subprocess(venv_directory / "bin/python", "-m", "pip", "install", *flags, target)
    shutil.rmtree(source_copy)
    assert (site_packages / "workbench/assets/main.js").is_file()

    base_url = start_server("branchy_net", command=[venv_directory / "bin/stagescope", "view"], cwd=tmp_path)
    ui = create_driver(base_url)
    ui.page.goto(base_url)
    ui.wait_for_stage("import")
    ui.press_key("r")
    ui.page.locator(".dumps .ag-row").first.click()
    expect(ui.inspector.locator(".histogram .bars path").first).to_be_attached()
