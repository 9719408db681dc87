"""The report in Chromium: its slider and sample list, and its fit on a phone and on paper."""

import shutil

import pandas as pd
import pytest

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

A4_TEXT_WIDTH = 680


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield (chromium := driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"]))
        chromium.close()


@pytest.fixture
def page(browser, demo):
    tab, faults = browser.new_page(viewport={"width": 1366, "height": 768}), []
    tab.on("pageerror", faults.append)
    tab.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    tab.goto((demo[0] / "figures/report.html").as_uri())
    yield tab
    tab.close()
    assert faults == []


def table(demo, name):
    return pd.read_parquet(demo[0] / "tables" / f"{name}.parquet")


def shown_rows(page, selector):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"{selector} tbody tr:visible").evaluate_all(script)


def assert_shows(page, row):
    assert row["promise"] in page.locator(".option:visible .promise").inner_text()
    assert shown_rows(page, ".option")[0] == ["Certified policy", f"{row['accuracy']:.1%}", f"{row['cost']:.1%}"]


def test_the_slider_shows_the_saved_tables_also_after_back(page, demo, tmp_path):
    own, targets = table(demo, "certified"), table(demo, "targets").query("policy == 'certified'")
    assert_shows(page, own.iloc[0])
    stops = pd.concat([own, targets]).drop_duplicates("target").sort_values("target")
    slider = page.locator("#slider input")
    slider.press("Home")
    for _, row in stops.iterrows():
        assert_shows(page, row)
        slider.press("ArrowRight")
    slider.press("Home")
    (elsewhere := tmp_path / "elsewhere.html").write_text("Elsewhere")
    page.goto(elsewhere.as_uri())
    page.go_back()
    assert_shows(page, stops.iloc[int(slider.input_value())])


def test_the_samples_are_the_saved_ones_and_can_be_sorted(page, demo):
    samples = table(demo, "samples")

    def listed(rows):
        return [[row.sample_id, row.label, row.prediction, f"{row.confidence:.1%}"] for row in rows.itertuples()]

    def shown():
        return [row[1:5] for row in shown_rows(page, "#sample-list")]

    assert shown() == listed(samples.nlargest(8, "suspect"))
    assert (
        page.locator("#sample-list img:visible").evaluate_all("all => all.filter(img => img.naturalWidth).length") == 8
    )
    page.select_option("#kind", "hard")
    page.click("#more")
    page.click("#more")
    hard = samples.nlargest(24, "hard")
    assert (shown(), page.is_visible("#more")) == (listed(hard), False)
    for ascending in (True, False):
        page.get_by_role("button", name="Confidence").click()
        assert shown() == listed(hard.sort_values("confidence", ascending=ascending, kind="stable"))
    page.select_option("#order", label="label, ascending")
    assert shown() == listed(hard.sort_values("label", kind="stable"))


def test_nothing_spills_off_a_phone_or_is_clipped_in_print(page):
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details:not([open])").count() == 0
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_TEXT_WIDTH, "height": 800})
    edges = page.locator("table, img").evaluate_all("all => all.map(each => each.getBoundingClientRect().right)")
    assert max(edges) <= A4_TEXT_WIDTH + 1
