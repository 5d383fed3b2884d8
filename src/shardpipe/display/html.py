"""The preview's markup. It is built as a tree, so that text from the data cannot become markup."""

import base64
import hashlib
from importlib import resources
from xml.etree.ElementTree import Element, tostring

Content = Element | str | None

# Control characters are shown as symbols, since a browser would drop or hide them.
_CONTROLS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"}


def tag(name: str, *content: Content, **attributes: object) -> Element:
    """Make an element. `name` may go on with classes, as in "p.note"; "_" in attributes is "-"."""
    name, *classes = name.split(".")
    element = Element(name, {key.replace("_", "-"): str(v) for key, v in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for each in content:
        if isinstance(each, Element):
            element.append(each)
        elif each and len(element):
            element[-1].tail = (element[-1].tail or "") + each.translate(_CONTROLS)
        elif each:
            element.text = (element.text or "") + each.translate(_CONTROLS)
    return element


def note(text: str) -> Element:
    """Make a remark, styled so that it is not mistaken for data."""
    return tag("p.note", text)


def cut_note(shown: int, total: int, unit: str) -> Element | None:
    """Say that something was cut, if it was."""
    return note(f"Cut: the first {shown:,} of {total:,} {unit}") if total > shown else None


def short(text: str, limit: int) -> str:
    """Cut a name, for a place that has no room for a note."""
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def document(title: str, *body: Content) -> str:
    """Return a page that may run nothing and request nothing."""
    style = resources.files(__package__).joinpath("preview.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; img-src data:; media-src data:; style-src 'sha256-{digest}'; "
        "base-uri 'none'; form-action 'none'"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", style),
    )
    return f"<!doctype html>\n{markup(tag('html', head, tag('body', *body), lang='en'))}\n"


def markup(element: Element) -> str:
    """Return an element as HTML, with an escape for any character that UTF-8 cannot hold."""
    return tostring(element, "unicode", method="html").encode(errors="backslashreplace").decode()
