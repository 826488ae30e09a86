"""Terminal tables align by display width and keep names as plain text. `--help` imports no large library."""

import subprocess
import sys

from tests.support.paths import ROOT
from workbench.cli.output import format_table


def test_table_aligns_chinese_and_escaped_names():
    rows = [("node", "runs"), ("卷积层", "1"), ("conv_1", "20"), ("a\x1b", "300")]
    assert format_table(rows, right_aligned=(1,)) == [
        "node    runs",
        "卷积层     1",
        "conv_1    20",
        "a\\x1b    300",
    ]


def test_command_prints_names_aligned_and_unchanged(stagescope, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    long_name = "[bold]:smile:" + "x" * 200
    path = tmp_path / "op_summary.csv"
    header = "Op Name,OP Type,Task Start Time(us),Task Duration(us)\n"
    path.write_text(f"{header}a,卷积,0,10\nb,{long_name},20,10\n", encoding="utf-8")
    lines = stagescope("inspect", path).out.splitlines()
    (chinese_row,) = [line for line in lines if line.startswith("卷积")]
    (long_row,) = [line for line in lines if line.startswith(long_name)]
    # Each of the two Chinese characters takes two columns.
    assert chinese_row == long_row.replace(long_name, "卷积" + " " * (len(long_name) - 4))


def test_help_imports_no_large_library():
    script = (
        "import atexit, sys; from workbench.cli.main import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main(['run', '--help'])"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "workbench.cli.parser" in result.stderr.split()
    assert {"dash", "flask", "numpy", "onnx", "rich"}.isdisjoint(result.stderr.split())
