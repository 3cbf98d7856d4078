"""Opens the view or a report in a browser that notes whatever a page must not do."""

import json
import re
from pathlib import Path

import pytest

from support.running import wait_until


def report_data(page):
    """The runs that a report holds, from its bytes or its path."""
    page = page if isinstance(page, bytes) else Path(page).read_bytes()
    return json.loads(re.search(rb'id="report">(.*?)</script>', page, re.DOTALL)[1])["runs"]


@pytest.fixture
def visit(browser):
    """`visit(url)` opens a page. It must raise no error, run no text, and ask nobody but its own server."""
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    page, trouble, places = browser.new_page(viewport={"width": 1400, "height": 900}), [], []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: "status of 40" in message.text or trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith(tuple(places)) or trouble.append(request.url))

    def open_page(url):
        url = url if "://" in str(url) else Path(url).as_uri()
        places.append(url.partition("#")[0])
        page.goto(url)
        return page

    yield open_page
    assert_is_only_text(page)
    page.close()
    assert not trouble


def assert_is_only_text(page):
    found = page.evaluate("() => [window.ran, document.images.length, document.scripts.length]")
    assert found == [None, 0, 3]


def _ask_chart(page, title, question, *arguments):
    """Finds, draws and reads the chart in one turn of the page, since a refresh may replace its canvas.

    A locator would take two turns: one to find the canvas, and one to run the script.
    """
    script = f"""([title, ...values]) => {{
        const canvas = [...document.querySelectorAll("canvas")].find((one) => one.ariaLabel === title);
        if (!canvas) return null;
        canvas.scrollIntoView({{ block: "nearest" }});
        dispatchEvent(new Event("scroll"));
        return ({question})(Chart.getChart(canvas), ...values);
    }}"""
    return wait_until(lambda: page.evaluate(script, [title, *arguments]), 60)


def click_point(page, title, step, line=0):
    """Clicks where the chart has drawn that step of a line."""
    where = """(chart, step, line) => {
        const index = chart.data.datasets[line].data.findIndex((point) => point.x === step);
        const [{ x, y }, area] = [chart.getDatasetMeta(line).data[index], chart.chartArea];
        const within = (value, low, high) => Math.min(Math.max(value, low + 2), high - 2);
        return { x: within(x, area.left, area.right), y: within(y, area.top, area.bottom) };
    }"""
    page.get_by_role("img", name=title, exact=True).click(position=_ask_chart(page, title, where, step, line))


def drawn_lines(page, title):
    """The points of each line of a chart."""
    points = "(chart) => chart.data.datasets.map((line) => line.data.map(({ x, y }) => [x, y]))"
    return _ask_chart(page, title, points)
