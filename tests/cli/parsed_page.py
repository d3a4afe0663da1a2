"""Read a page as a browser would."""

from html.parser import HTMLParser
from pathlib import Path

# None of these loads or runs anything.
INERT_TAGS = (
    "html head meta title style body header footer nav section div h1 h2 h3 p ul li a b bdi br "
    "code small span dl dt dd table thead tr th td figure figcaption svg rect line path text"
)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self._texts = Path(path).read_text(encoding="utf-8"), [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._texts.append(" " * (tag not in ("b", "bdi", "span")))

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)

    @property
    def words(self):
        return " ".join("".join(self._texts).split())

    def assert_inert(self):
        assert {tag for tag, _ in self.tags} <= set(INERT_TAGS.split())
        for _, attributes in self.tags:
            assert not [name for name in attributes if name.startswith(("on", "src", "style"))]
            assert attributes.get("href", "#").startswith("#")
        (policy,) = [each["content"] for _, each in self.tags if "http-equiv" in each]
        assert policy.startswith("default-src 'none'; style-src 'sha256-")
