"""Reports of a model whose names are all hostile, and a way to open them."""

from dataclasses import dataclass, field

import pytest

from tests.report.subjects import write_reports


@pytest.fixture(scope="session")
def reports(tmp_path_factory):
    return write_reports(tmp_path_factory.mktemp("reports"))


@dataclass
class Seen:
    errors: list = field(default_factory=list)
    requests: list = field(default_factory=list)


@pytest.fixture(scope="module")
def visit(browser):
    """Opens a file, and gives the page and everything that it logs or asks for."""

    def opened(file, **options):
        page, seen = browser.new_page(offline=True, **options), Seen()
        page.set_default_timeout(120_000)
        page.on("console", lambda message: seen.errors.append(message.text))
        page.on("pageerror", lambda error: seen.errors.append(str(error)))
        page.on("request", lambda request: seen.requests.append(request.url))
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-ready]", state="attached")
        return page, seen

    return opened
