"""Builds HTML as a tree, so that text from a package can never become markup."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ..terminal import plain


def add(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    """In an attribute's name `_` stands for `-`, and one at the end is dropped, as in `class_`."""
    named = {k.rstrip("_").replace("_", "-"): plain(v, "\n") for k, v in attributes.items() if v}
    child = ElementTree.SubElement(parent, tag, named)
    child.text = plain(text, "\n")
    return child


def page(title: str) -> tuple[Element, Element, Element]:
    """The document, its head and its body."""
    html = Element("html", lang="en")
    head = add(html, "head")
    add(head, "meta", charset="utf-8")
    add(head, "title", title)
    return html, head, add(html, "body")


def render(html: Element) -> str:
    return f"<!DOCTYPE html>\n{ElementTree.tostring(html, 'unicode', method='html')}\n"
