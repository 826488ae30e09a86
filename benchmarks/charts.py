"""Measure the canvas chart on the Memory or Timeline page."""

from playwright.sync_api import Page

_MEASURE_ZOOM_FPS = """async () => {
    const canvas = document.querySelector(".chart canvas");
    const start = performance.now();
    for (let frame = 0; frame < 60; frame++) {
        canvas.dispatchEvent(new WheelEvent("wheel", {deltaY: frame % 20 < 10 ? -30 : 30, clientX: 600, clientY: 400}));
        await new Promise(requestAnimationFrame);
    }
    return 60000 / (performance.now() - start);
}"""


def wait_for_chart(page: Page) -> None:
    page.wait_for_function("document.querySelector('.chart')?.chart", timeout=300_000)


def count_boxes(page: Page) -> int:
    return page.evaluate("document.querySelector('.chart').chart.data.boxes.length")


def measure_zoom_fps(page: Page) -> float:
    return page.evaluate(_MEASURE_ZOOM_FPS)
