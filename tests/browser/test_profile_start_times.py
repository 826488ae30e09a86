"""The Timeline page of a profile whose start times are unusable."""

from playwright.sync_api import expect

from tests.support.profile_files import build_csv, write_file


def test_rounded_start_times_give_no_idle_time(ui, tmp_path):
    ui.open_page("timeline", write_file(tmp_path / "op_summary.csv", build_csv(["1.77806E+15"] * 4)))
    for text in ("The start times are rounded", "Summed task time47.0 µs", "Idleunknown"):
        expect(ui.page.locator("body")).to_contain_text(text)
