"""Reports in real Chromium, as Markdown and in a notebook. One file, so that they are made once."""

import csv
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import narrowgauge
from tests.report.subjects import FILE, FORMULA, MARKUP, SAMPLE
from tests.support.command import run

COMMANDS = ["compare", "calibrate", "evaluate", "inspect", "benchmark"]
ROWS = "#layer-table tbody tr:not([hidden])"
PHONE = {"width": 375, "height": 700}


@pytest.fixture(scope="module")
def compared(reports, visit):
    return visit(reports.page("compare"))


@pytest.fixture
def page(compared):
    page, seen = compared
    yield page
    assert seen.errors == []
    assert page.evaluate("window.hacked") is None


def column(page, at):
    return page.locator(f"{ROWS} td:nth-child({at})").all_text_contents()


def selected(page):
    """The name of the selected layer, in the detail, the table and the graph."""
    places = ("#detail h3", "tr[aria-current] td:first-child", ".node.selected title")
    (name,) = {page.locator(place).text_content() for place in places}
    return name


@pytest.mark.parametrize("command", COMMANDS)
def test_each_page_opens_offline_without_errors_and_fits_a_phone(reports, visit, command):
    file = reports.page(command)
    page, seen = visit(file, viewport=PHONE, color_scheme="dark")
    assert seen.errors == []
    assert [url for url in seen.requests if not url.startswith("data:")] == [file.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.locator(".chart svg").count() == page.locator(".chart").count()
    assert page.evaluate("window.hacked") is None
    assert page.locator("img[src=x], a, u").count() == 0
    assert command == "evaluate" or FILE in page.locator("header").text_content()
    assert file.stat().st_size < 1e6
    page.close()


def test_the_verdict_comes_first_and_is_drawn_to_scale(reports, page):
    result = reports.results["compare"]
    assert page.locator("main > :first-child h1").text_content() == result.summary
    zero, limit, drop, reach = (
        page.locator(f".track .{name}").bounding_box()
        for name in ("zero", "limit", "drop", "reach")
    )
    per_point = (reach["x"] + reach["width"] - zero["x"]) / result.drop_bound
    assert drop["x"] + drop["width"] / 2 - zero["x"] == pytest.approx(
        result.drop * per_point, abs=2
    )
    assert limit["x"] - zero["x"] == pytest.approx(per_point, abs=2)


def test_sorting_and_searching(reports, page):
    layers = reports.results["compare"].layers
    ranked = [each.name for each in sorted(layers, key=lambda each: -each.own_error)]
    page.get_by_role("button", name="Own error").click()
    assert column(page, 1) == ranked
    assert ranked[0] == MARKUP
    page.keyboard.press("Enter")
    assert column(page, 1)[-1] == MARKUP
    page.fill("#layer-table input", "CONV")
    assert column(page, 2) == ["Conv"] * 3
    page.fill("#layer-table input", "")
    assert len(column(page, 1)) == len(layers)


def test_selection_by_mouse_and_by_keyboard(page):
    page.locator(ROWS, has_text="third").click()
    assert selected(page) == "third"
    page.locator(".node", has_text=FORMULA).click()
    assert selected(page) == FORMULA
    page.locator("#graph").press("ArrowDown")
    assert selected(page) == MARKUP
    page.wait_for_selector("#histogram .band rect", state="attached")
    page.locator("#layer-table .scroll").press("End")
    assert selected(page) == column(page, 1)[-1]


def test_a_name_stays_text_in_a_charts_label(page):
    assert "</script><img" in page.locator(".chart .bar title").nth(2).text_content()
    assert page.locator("a").count() == 0


def test_colourings_and_themes_differ(page):
    def fills():
        return page.evaluate("[...document.querySelectorAll('.node rect')].map(e => e.style.fill)")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    by_error, light = fills(), background()
    page.get_by_label("Error", exact=True).press("ArrowRight")
    assert fills() != by_error
    assert "int8" in page.locator("#legend").text_content()
    page.click("#theme")
    assert background() != light


def test_names_stay_text_in_csv(reports, page):
    with page.expect_download() as download:
        page.click("#layer-table .download")
    with Path(download.value.path()).open(encoding="utf-8-sig", newline="") as file:
        rows = {row["Layer"]: row for row in csv.DictReader(file)}
    assert f"'{FORMULA}" in rows
    worst = next(each for each in reports.results["compare"].layers if each.rank == 1)
    assert float(rows[MARKUP]["Own error"]) == pytest.approx(worst.own_error)
    with (reports.folder / "b.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["name"] == f"'{FILE}"


def test_changed_samples_are_shown_only_on_request(reports, page):
    changed = round(reports.results["compare"].drop * 120 / 100)  # the labels are float's answers
    assert f"{changed} of 120 samples" in page.locator(".gallery").text_content()
    assert page.locator(".gallery img").first.evaluate("e => e.naturalWidth") == 12
    assert SAMPLE in page.locator(".gallery").text_content()
    assert "Wrong answers" in reports.page("evaluate").read_text()
    words = ("--data", reports.data["data"], "--preprocess", reports.data["preprocess"])
    private = reports.folder / "without.html"
    done = run("compare", reports.model, reports.broken, *words, "--report", private)
    assert done.returncode == 0, done.stderr
    assert "data:image" not in private.read_text()
    assert "u&gt;private" not in private.read_text()


def test_a_calibrations_page_has_every_part(reports):
    text = reports.page("calibrate").read_text()
    for part in ("Candidates", "Every candidate", "Latency", "held-out samples got", '"counts"'):
        assert part in text


@pytest.mark.parametrize("command", COMMANDS)
def test_markdown_and_notebook_views_hold_no_markup_from_names(reports, command):
    result = reports.results[command]
    rendered = MarkdownIt("commonmark").enable("table").render(result.to_markdown())
    for view in (rendered, result._repr_html_()):
        assert not any(tag in view for tag in ("<img", "<a ", "</script"))
        assert command == "evaluate" or "&lt;img src=x" in view


def test_markdown_names_the_worst_layer_first_and_the_call(reports, tmp_path):
    file = tmp_path / "r.md"
    narrowgauge.compare(reports.model, reports.broken, **reports.data, threshold=1, report=file)
    text = file.read_text()
    assert "**keep-float:**" in text
    assert "/script" in text.split("| Layer |")[1].splitlines()[2]
    assert f"narrowgauge.compare({str(reports.model)!r}, {str(reports.broken)!r}" in text
