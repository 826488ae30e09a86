"""Two offline models in one directory have their weights compared."""

from engine.cann import open_files
from tests.support.cann_files import get_cann_path


def test_diff_detects_changed_weight_between_parts(stagescope, tmp_path):
    content = get_cann_path("om/a3c_pong_model.om").read_bytes()
    (tmp_path / "a.om").write_bytes(content)
    weights = (node.weight for node in open_files(tmp_path / "a.om").finish().final_stage.graph if node.weight)
    offset = content.index(max((weight.load().tobytes() for weight in weights), key=len))
    (tmp_path / "b.om").write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
    report = stagescope("diff", tmp_path, tmp_path, "--a", "part=a.om", "--b", "part=b.om", "--json").json
    assert (report["identical"], len(report["changed"])) == (False, 1)
