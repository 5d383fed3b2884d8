"""One self-contained HTML page of samples, spread evenly over a dataset."""

from typing import NamedTuple
from xml.etree.ElementTree import Element

from tokenizers import Tokenizer

from shardpipe.dataset import opening
from shardpipe.dataset.dataset import Dataset, view_of
from shardpipe.dataset.view import View
from shardpipe.errors import DamagedSampleError, DataError, UsageError
from shardpipe.format.manifest import TOKENIZER_NAME, read_attachment
from shardpipe.inspection.preview_fields import Meanings, show_fields
from shardpipe.inspection.preview_html import Content, document, short, tag
from shardpipe.storage import Location, locate

_HINTS = {
    "boxes": "Dashed boxes are crowds, and dotted ones are difficult. Point at a label to see its box.",
    "audio": "Spectrograms go up to half the sample rate.",
    "doc_words": "Marked words are those that the training labels give as keyphrases.",
}


class Written(NamedTuple):
    """What a page came to."""

    shown: int
    total: int
    size: int
    problems: list[str]


def write_preview(
    url: str, out: Location, count: int, index: str | None = None, version: int | None = None
) -> Written:
    """Write a page of at most `count` samples. Damaged ones are shown as such."""
    if not out.name.lower().endswith((".html", ".htm")):  # so it never replaces a dataset's file
        raise UsageError(f"{out} is no name for a web page. Give --out a file that ends in .html.")
    data = opening.open(url, index=index, version=version)
    fields = {name for part in view_of(data).parts for name in part.store.manifest.fields}
    count = min(count, len(data))
    positions = [step * (len(data) - 1) // max(count - 1, 1) for step in range(count)]
    chosen = data.select_fields(fields).take(positions)
    view, problems = view_of(chosen), []
    try:
        tokenizer = _tokenizer(view)
    except DataError as error:
        tokenizer = None
        problems.append(str(error))
    classes = data.info.get("classes")
    meanings = Meanings(classes if isinstance(classes, list) else [], tokenizer)

    title, kind = str(locate(url)), short(view.manifest.kind, 40)
    which = f"{count:,} of {len(data):,}, spread evenly" if count < len(data) else f"all {count:,}"
    ids_only = "input_ids" in fields and tokenizer is None and not problems
    header = tag(
        "header",
        tag("h1", title),
        tag("p", f"Kind: {kind} · Samples: {which}"),
        tag("p", "Ids are shown: convert with --tokenizer to see text.") if ids_only else None,
        *(tag("p.problem", problem) for problem in problems),
    )
    cards = [_card(chosen, n, at, meanings, problems) for n, at in enumerate(positions)]
    hints = [hint for name, hint in _HINTS.items() if name in fields]
    if any(card.find(".//img") is not None or card.find(".//svg") is not None for card in cards):
        hints.append("Pictures and sound are reduced copies.")
    footer = tag("footer", " ".join(hints))
    page = document(f"{title} · shardpipe preview", header, tag("main", *cards), footer)
    out.write(page)
    return Written(count, len(data), len(page), problems)


def _card(
    chosen: Dataset, place: int, position: int, meanings: Meanings, problems: list[str]
) -> Element:
    columns = chosen.index.slice(place, 1).to_pylist()[0]
    heading = tag("h2", tag("bdi", short(columns.pop("key"), 200)), tag("small", f"#{position}"))
    try:
        sample = chosen[place]
    except DamagedSampleError as error:
        problems.append(str(error))
        return tag("article.damaged", heading, tag("p.problem", short(str(error), 1000)))
    extra = {name: v for name, v in columns.items() if name not in sample and v is not None}
    content: list[Content] = show_fields({**sample, **extra}, meanings)
    return tag("article", heading, *content)


def _tokenizer(view: View) -> Tokenizer | None:
    """Load the dataset's own copy. A name in a manifest is data, and is never looked up."""
    for part in view.parts:
        for attachment in part.store.manifest.attachments:
            if attachment.path == TOKENIZER_NAME:
                definition = read_attachment(part.store.folder, attachment)
                try:
                    loaded: Tokenizer = Tokenizer.from_buffer(definition)
                except ValueError as error:
                    raise DataError(
                        f"{part.store.folder / TOKENIZER_NAME} does not load: "
                        f"{short(str(error), 200)}. Upgrade the package `tokenizers`."
                    ) from None
                return loaded
    return None
