"""Write the page of one run."""

from cli.pages.files import written_whole
from cli.pages.render import render
from ledger.log.store import Store
from ledger.report.run_page import RunPage

MOST_ROWS = 1_000


def write_run_page(path: str, store: Store, page: RunPage) -> None:
    html = render("run.html", **page, most_rows=MOST_ROWS)
    with written_whole(path, store) as file:
        file.write(html)
