"""BERT-KPE's cached features and batches, one loop per rule."""

import functools
import unicodedata

import torch

from shardpipe.sources.keyphrase import kp20k


@functools.cache
def stem(word):
    from nltk.stem.porter import PorterStemmer  # here, since `make gpu-check` runs without it

    return PorterStemmer().stem(word)


def cached_record(document, engine, name, train, limit=510, widest=5, stems=False):
    tokens, valid = [], []
    for word in document["doc_words"]:
        pieces = engine.encode(word, add_special_tokens=False).tokens or ["[UNK]"]
        tokens, valid = tokens + pieces, valid + [1] + [0] * (len(pieces) - 1)
    w = sum(valid[:limit])
    words = document["doc_words"][:w]
    out = {
        "url": document["url"],
        "tokens": tokens[:limit],
        "valid_mask": valid[:limit],
        "doc_words": words,
    }
    if name in ("bert2rank", "bert2joint"):
        out["phrase_list"], out["mention_lists"], seen = [], [], []
        for n in range(1, min(widest, w) + 1):
            out["mention_lists"].append([])
            for i in range(w - n + 1):
                gram = form = " ".join(words[i : i + n]).lower()
                if stems:
                    form = [stem(each) for each in unicodedata.normalize("NFD", gram).split()]
                if form not in seen:
                    seen.append(form)
                    out["phrase_list"].append(gram)
                out["mention_lists"][-1].append(seen.index(form))
    if not train:
        return out
    spans = sorted((s for each in document["start_end_pos"] for s in each), key=lambda s: s[0])
    short = [(s, e) for s, e in spans if e < w and e - s + 1 <= widest]
    if name == "bert2span":
        firsts = [s for i, s in enumerate(spans) if i == 0 or spans[i - 1][0] != s[0]]
        kept = [(s, e) for s, e in firsts if e < w]
        out["s_label"] = [int(any(s == i for s, _ in kept)) for i in range(w)]
        out["e_label"] = [e for _, e in kept]
        return out if kept else None
    if name == "bert2tag":
        label, last = [0] * len(document["doc_words"]), -1
        for s, e in spans:
            if s > last:
                last = e
                for i in range(s, e + 1):
                    label[i] = 0 if e >= w else 4 if s == e else 1 if i == s else 3 if i == e else 2
        return out | {"label": label[:w]}
    if name == "bert2chunk":
        out["s_label"], out["e_label"] = [s for s, _ in short], [e for _, e in short]
        return out if short else None
    mentioned = {out["mention_lists"][e - s][s] for s, e in short}
    out["keyphrases"] = document["keyphrases"]
    out["ngram_label"] = [1 if p in mentioned else -1 for p in range(len(out["phrase_list"]))]
    if name == "bert2joint":
        rows = enumerate(out["mention_lists"])
        out["chunk_label"] = [int((i, i + n) in short) for n, row in rows for i in range(len(row))]
    alike = [len(set(out[key])) == 1 for key in ("ngram_label", "chunk_label") if key in out]
    return None if any(alike) else out


def reference_batch(records, ids, engine, name, train, widest=5, special=(1, 2, 3), hidden=3):
    chosen = [records[i] for i in ids]

    def padded(rows, value=0):
        rows = list(rows)
        return torch.tensor([row + [value] * (max(map(len, rows)) - len(row)) for row in rows])

    first, last, pad = special
    counts = [sum(each["valid_mask"]) for each in chosen]
    most = max(counts)
    slots = [(i, i + n) for n in range(widest) for i in range(most - n)]
    head = (
        padded(([first, *map(engine.token_to_id, r["tokens"]), last] for r in chosen), pad),
        padded([1] * (len(r["tokens"]) + 2) for r in chosen),
        padded([0, *r["valid_mask"], 0] for r in chosen),
    )
    scratch, word_mask = torch.zeros(len(ids), most, hidden), padded([1] * w for w in counts)
    if name == "bert2span":
        if not train:
            return (*head, scratch, word_mask, counts, ids)
        starts, ends = padded(r["s_label"] for r in chosen), padded(r["e_label"] for r in chosen)
        end_mask = padded([1] * len(r["e_label"]) for r in chosen)
        return (*head, scratch, word_mask, starts, ends, end_mask, ids)
    if name == "bert2tag":
        tail = padded(r["label"] for r in chosen) if train else counts
        return (*head, word_mask, scratch, tail, ids)
    if name == "bert2chunk":
        gram_mask = padded([int(e < w) for _, e in slots] for w in counts)
        if not train:
            return (*head, gram_mask, scratch, counts, ids)
        labelled = [set(zip(r["s_label"], r["e_label"], strict=True)) for r in chosen]
        labels = padded([int(slot in spans) for slot in slots] for spans in labelled)
        return (*head, gram_mask, scratch, labels, ids)
    mentions = padded(
        [r["mention_lists"][e - s][s] if e < w else -1 for s, e in slots]
        for r, w in zip(chosen, counts, strict=True)
    )
    phrases = [len(r["phrase_list"]) for r in chosen]
    mask = torch.stack([mentions != p for p in range(max(phrases))], dim=1)
    if not train:
        return (*head, mask, scratch, phrases, ids)
    ranks = padded(r["ngram_label"] for r in chosen)
    if name == "bert2rank":
        return (*head, mask, scratch, ranks, ids)
    chunks = padded((r["chunk_label"] for r in chosen), -1)
    return (*head, mask, scratch, ranks, chunks, mentions, ids)


def prepared(raw, parse):
    """The pre-tokenization file of some raw records."""
    documents = []
    for record in raw:
        try:
            found = parse(record)
        except kp20k.DroppedError:
            continue
        fields = {name: getattr(found, name) for name in found.__struct_fields__}
        documents.append(fields | {"url": found.url or len(documents)})
    return documents
