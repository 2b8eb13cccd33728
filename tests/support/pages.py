"""Reads an HTML page as a browser's parser would, into a flat list of elements."""

from dataclasses import dataclass
from html.parser import HTMLParser


@dataclass
class Element:
    tag: str
    attributes: dict
    # Up to the next tag.
    text: str = ""


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.found, self.open = [], False

    def handle_starttag(self, tag, attributes):
        self.found.append(Element(tag, dict(attributes)))
        self.open = True

    def handle_endtag(self, tag):
        self.open = False

    def handle_data(self, data):
        if self.open:
            self.found[-1].text += data


def elements(path, *tags):
    parser = _Parser()
    parser.feed(path.read_text("utf-8"))
    return [element for element in parser.found if element.tag in tags or not tags]


def commands(site, project):
    """The front page's install commands for `project`, by their labels."""
    found, inside, label = {}, False, None
    for element in elements(site / "index.html", "section", "dt", "code"):
        if element.tag == "section":
            inside = element.attributes["id"] == project
        elif element.tag == "dt":
            label = element.text
        elif inside:
            found[label] = element.text
    return found


def grid(site):
    """For each file on the front page, the word in each of its cells."""
    rows, row = {}, []  # The legend comes before any file.
    for element in elements(site / "index.html", "a", "span"):
        if element.tag == "a":
            row = rows[element.text] = []
        else:
            row.append(element.text)
    return rows
