"""How a `Dataset` shows itself in a notebook."""

from xml.etree.ElementTree import Element

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.inspection.preview import meanings_of, sample_card
from shardpipe.inspection.preview_fields import Meanings
from shardpipe.inspection.preview_html import document, markup, note, short, tag
from shardpipe.reading.dataset import Dataset, view_of
from shardpipe.reading.view import View

_SAMPLES, _CLASSES = 3, 8
#: Nobody waits for a display, so it reads no larger sample, and loads no larger index whole.
_MOST_SAMPLE_BYTES, _MOST_INDEX_ROWS = 16 << 20, 1 << 20
_FRAME_STYLE = "width: 100%; height: 380px; border: 0; resize: vertical"


def html_of(dataset: Dataset) -> str:
    """Return a summary and the first samples as HTML. What cannot be read is reported in it.

    The samples are in a sandboxed frame, which keeps their styles and the notebook's apart.
    """
    view, problems = view_of(dataset), list[str]()
    meanings, cards = Meanings([], None), list[Element]()
    try:
        meanings = meanings_of(view, problems)
        cards = [_card(view, position, meanings) for position in range(min(_SAMPLES, view.size))]
    except (ShardpipeError, OSError) as error:
        problems.append(str(error))
    lines = [repr(dataset), f"Kind: {view.manifest.kind}, version {dataset.version}"]
    if classes := meanings.classes:
        names = ", ".join(map(str, classes[:_CLASSES]))
        lines.append(f"Classes ({len(classes):,}): {names}{', ...' if classes[_CLASSES:] else ''}")
    text = "\n".join(short(line, 1000) for line in [*lines, *problems])
    page = document("Samples", tag("main.few", *cards))
    frame = tag("iframe", srcdoc=page, sandbox="", title="The first samples", style=_FRAME_STYLE)
    return markup(tag("div", tag("pre", text), frame if cards else None))


def _card(view: View, position: int, meanings: Meanings) -> Element:
    part, _, own = next(view.locate(np.array([position])))
    if part.samples.is_lazy:
        one = View([part._replace(samples=part.samples.take(own))])
    elif part.samples.index_rows <= _MOST_INDEX_ROWS:
        one = View([part], own)
    else:
        return tag("article", note(f"Not read, as the index is large. Look at data[{position}]."))
    if one.mean_bytes > _MOST_SAMPLE_BYTES:
        return tag("article", note(f"Not read, as the sample is large. Look at data[{position}]."))
    return sample_card(Dataset(one), 0, position, meanings, [])
