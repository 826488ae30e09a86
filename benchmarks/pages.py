"""Time each page's first opening in Chromium: from the click to the first changed frame, and to its content.

python -m benchmarks.pages MODEL.onnx
"""

import sys
from pathlib import Path
from typing import NamedTuple

from playwright.sync_api import Page

from benchmarks.launch import open_stagescope, wait_until_compiled
from benchmarks.markdown import print_header, print_row
from workbench.site_map import PAGES

_MEASURE_CLICK = """async (name) => {
    const waitForPaint = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const start = performance.now();
    document.querySelector(`nav a[href^="${name}?"]`).click();
    await waitForPaint();
    const responseMs = performance.now() - start;
    const findElement = (selector) => document.querySelector(selector);
    while (!findElement(`.page[data-page=${name}]`) || findElement("#page .spinner")) await waitForPaint();
    return [responseMs, performance.now() - start];
}"""


class PageTimes(NamedTuple):
    response_ms: float
    content_ms: float


def measure_pages(page: Page) -> dict[str, PageTimes]:
    """Open every page except Stages in the tab `page`, whose model is compiled. Return the times by page title."""
    times_by_title = {}
    for name, site_page in PAGES.items():
        if name != "stages":
            page.wait_for_timeout(700)
            times_by_title[site_page.title] = PageTimes(*page.evaluate(_MEASURE_CLICK, name))
    return times_by_title


def main() -> None:
    print_header("ms", "response", "content")
    with open_stagescope(Path(sys.argv[1]).resolve()) as (page, _):
        wait_until_compiled(page)
        page.wait_for_selector("#inspector h2")
        for title, times in measure_pages(page).items():
            print_row(title, f"{times.response_ms:,.0f}", f"{times.content_ms:,.0f}")


if __name__ == "__main__":
    main()
