"""The comparison of two models names the weights that it could not compare."""

from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.support.weight_files import save_external_data_model


def test_missing_weights_are_not_reported_as_the_same(ui, tmp_path):
    path_with_weights = save_external_data_model(tmp_path / "a", has_weights=True)
    path_without_weights = save_external_data_model(tmp_path / "b", has_weights=False)
    ui.open_page(model=path_with_weights, vs=urlencode({"model": path_without_weights}))
    changes = ui.page.locator("#changes")
    expect(changes).to_contain_text("The two graphs have the same structure.")
    expect(changes).to_contain_text("Not compared: the values of 1 weight")
