"""`convert keyphrase` and `recipes.bert_kpe`."""

import itertools
import json
import pickle
import unicodedata

import pytest
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nltk.stem.porter import PorterStemmer
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.convert.conversion import Settings, convert
from shardpipe.convert.engines import LocalWorkers
from shardpipe.recipes.bert_kpe import _scratch
from shardpipe.sources.keyphrase import kp20k, openkp
from shardpipe.sources.keyphrase.source import keyphrase_source
from shardpipe.sources.tokenizer import Tokenizer
from shardpipe.storage import locate
from tests.helpers import numbered, plain

CLASSES = ["bert2span", "bert2tag", "bert2chunk", "bert2rank", "bert2joint"]
VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "deep", "net", "##s", "learn", "a", "Deep"]
STEM = PorterStemmer().stem
FILLER = "x " * 20
PAGES = [
    {
        "url": "http://a.example/1",
        "text": "Deep nets learn deep",
        "KeyPhrases": [["deep", "nets"], ["Deep"]],
    },
    {"url": "http://a.example/2", "text": "a net", "KeyPhrases": [["net."]]},
]


def word_piece_tokenizer(file, vocabulary=VOCABULARY):
    ids = {token: number for number, token in enumerate(vocabulary)}
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    made.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False)
    made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    made.save(str(file))
    return file


def jsonl(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return word_piece_tokenizer(tmp_path_factory.mktemp("tiny") / "tokenizer.json")


@pytest.fixture
def run(run_cli, tmp_path, tiny):
    """Convert records or a file. Returns the dataset and the summary, or the error."""
    numbers = itertools.count()

    def run(records, model_class, *options, name="in.json", tokenizer=tiny, status=0):
        file = jsonl(tmp_path / name, records) if isinstance(records, list) else records
        out = tmp_path / f"out{next(numbers)}"
        chosen = ("--tokenizer", tokenizer, "--model-class", model_class, "--workers", 1)
        said = run_cli("convert", "keyphrase", file, out, *chosen, *options, status=status)
        said = " ".join(said.split())
        return said if status else (sp.open(out), said)

    return run


def batches(data, train, batch_size=8, **options):
    options = {"hidden_size": 3, **options}
    return list(sp.recipes.bert_kpe(data, train=train, batch_size=batch_size, **options))


# The reference: BERT-KPE's cached features and batches, one loop per rule.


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
                    form = [STEM(each) for each in unicodedata.normalize("NFD", gram).split()]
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


def assert_same(batch, expected):
    assert type(batch) is tuple and len(batch) == len(expected)
    for ours, theirs in zip(batch, expected, strict=True):
        if isinstance(theirs, list):
            assert ours == theirs and {type(each) for each in ours} == {int}
        else:
            assert type(ours) is torch.Tensor and ours.is_contiguous()
            assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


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


# PAGES with phrases of up to two words. The first has the spans [0, 1], [0, 0] and [3, 3], and the
# candidates deep, nets, learn, "deep nets", "nets learn" and "learn deep".
HEAD = [
    [[1, 9, 5, 6, 7, 4, 2], [1, 8, 5, 2, 3, 3, 3]],
    [[1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0]],
    [[0, 1, 1, 0, 1, 1, 0], [0, 1, 1, 0, 0, 0, 0]],
]
ZEROS = [[[0.0] * 3] * 4] * 2
WORD_MASK = [[1, 1, 1, 1], [1, 1, 0, 0]]
GRAM_MASK = [[1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 1, 0, 0]]
MENTIONS = [[0, 1, 2, 0, 3, 4, 5], [0, 1, -1, -1, 2, -1, -1]]
PHRASE_MASK = [[[each != p for each in row] for p in range(6)] for row in MENTIONS]
RANKS = [[1, -1, -1, 1, -1, -1], [-1, 1, -1, 0, 0, 0]]
CHUNKS = [[1, 0, 0, 1, 1, 0, 0], [0, 1, 0, -1, -1, -1, -1]]
STARTS = [[1, 0, 0, 1], [0, 1, 0, 0]]
WORKED_OUT = {  # what both tuples have, then the rest for training and for testing
    "bert2span": ([ZEROS, WORD_MASK], [STARTS, [[1, 3], [1, 0]], [[1, 1], [1, 0]]], [4, 2]),
    "bert2tag": ([WORD_MASK, ZEROS], [[[1, 3, 0, 4], [0, 4, 0, 0]]], [4, 2]),
    "bert2chunk": ([GRAM_MASK, ZEROS], [[[1, 0, 0, 1, 1, 0, 0], [0, 1, 0, 0, 0, 0, 0]]], [4, 2]),
    "bert2rank": ([PHRASE_MASK, ZEROS], [RANKS], [6, 3]),
    "bert2joint": ([PHRASE_MASK, ZEROS], [RANKS, CHUNKS, MENTIONS], [6, 3]),
}


@pytest.mark.parametrize("name", CLASSES)
def test_tuples_are_as_worked_out(run, name):
    both, labels, counts = WORKED_OUT[name]
    data, _ = run(PAGES, name, "--max-phrase-words", 2)
    (batch,) = batches(data, True)
    expected = [torch.tensor(each)[batch[-1]] for each in (*HEAD, *both, *labels)]
    assert_same(batch, (*expected, batch[-1]))
    assert sorted(batch[-1]) == [0, 1]

    data, _ = run(PAGES, name, "--max-phrase-words", 2, "--mode", "dev")
    (batch,) = batches(data, False)
    assert_same(batch, (*map(torch.tensor, (*HEAD, *both)), counts, [0, 1]))


@st.composite
def documents(draw):
    known = st.sampled_from(["deep", "Deep", "net", "nets", "netss", "learns", "a", "?", "\u200b"])
    words = draw(st.lists(known, min_size=1, max_size=9))
    place = st.integers(0, len(words) - 1)
    spans = st.lists(st.tuples(place, place).map(sorted), min_size=1, max_size=2)
    found = draw(st.lists(spans, min_size=1, max_size=3))
    return {"doc_words": words, "keyphrases": [["a"]], "start_end_pos": found}


@pytest.mark.parametrize("name", CLASSES)
@settings(max_examples=20)
@given(
    drawn=st.lists(documents(), min_size=1, max_size=6),
    train=st.sampled_from([True, True, False]),
    limit=st.integers(3, 12),
    widest=st.integers(1, 5),
    stems=st.booleans(),
    from_cache=st.booleans(),
)
def test_batches_equal_the_reference(
    tmp_path_factory, tiny, name, drawn, train, limit, widest, stems, from_cache
):
    folder, tokenizer = tmp_path_factory.mktemp("drawn"), Tokenizer.load(str(tiny))
    sure = {"doc_words": ["a", "deep"], "keyphrases": [["a"]], "start_end_pos": [[[0, 0]]]}
    drawn = [each | {"url": n if stems else f"u{n}"} for n, each in enumerate([*drawn, sure])]
    made = (cached_record(d, tokenizer.engine, name, train, limit, widest, stems) for d in drawn)
    records = list(filter(None, made))
    options = Settings(workers=LocalWorkers(1))
    source = keyphrase_source(
        [locate(str(jsonl(folder / "in.json", records if from_cache else drawn)))],
        tokenizer,
        model_class=name,
        mode="train" if train else "dev",
        dataset=None,
        max_token=limit,
        max_phrase_words=widest,
        shard_bytes=options.shard_bytes,
        workers=options.workers,
    )
    summary = convert(source, locate(str(folder / "out")), options)
    data = sp.open(folder / "out")
    assert data.index["key"].to_pylist() == [str(each["url"]) for each in records]
    assert summary.notes.total() == (0 if from_cache else len(drawn) - len(records))
    found = batches(data, train, 3)
    assert sorted(i for batch in found for i in batch[-1]) == list(range(len(records)))
    for batch in found:
        expected = reference_batch(records, batch[-1], tokenizer.engine, name, train, widest)
        assert_same(batch, expected)


def test_openkp_words_and_phrases_follow_the_rules():
    phrases = [["A", "b?,."], [], ["a", "b"], ["b.?"], ["absent"], ["."], ["b"]]
    for listed in (phrases, json.dumps(phrases)):
        found = openkp.parse({"url": "u", "text": " A\tb \u0301\u0302 a B\n", "KeyPhrases": listed})
        assert found.doc_words == ["A", "b", "a", "B"]
        assert found.keyphrases == [["a", "b"], ["b."], ["absent"], ["b"]]
        assert found.start_end_pos == [[(0, 1), (2, 3)], [(1, 1), (3, 3)]]


@pytest.mark.parametrize("field", ["keyword", "keywords"])
def test_kp20k_words_and_phrases_follow_the_rules(field):
    keywords = (
        "Neural Network (NN); c++ [x]{y};3 d;50%;75v05;x 75v05;x x x x x x;x x x x x;absent;;"
        "neural network;d models x x x x x;experiment;(net"
    )
    abstract = f"C++'s 50% (a_b) 75v05 3-D models {FILLER} 75v05 experimental net"
    found = kp20k.parse({"title": "Neural networks", "abstract": abstract, field: keywords})
    assert " ".join(found.doc_words[:18]) == (
        "Neural networks . C++ ' s DIGIT % ( a _ b ) 75v05 DIGIT D models x"
    )
    assert list(zip(map(" ".join, found.keyphrases), found.start_end_pos, strict=True)) == [
        ("neural network", [(0, 1)]),
        ("c++", [(3, 3)]),
        ("digit d", [(14, 15)]),
        ("x x x x x", [(start, start + 4) for start in range(17, 33)]),
        ("experiment", [(38, 38)]),  # the stem of "experimental", though its own is "experi"
    ]


def test_dropped_documents_are_counted_by_reason_and_keys_run_through_the_rest(run):
    def paper(words, keyword, title="net"):
        return {"title": title, "abstract": "x " * (words - 2), "keyword": keyword}

    papers = [paper(19, "net"), paper(20, "net"), paper(30, "no"), paper(300, "net")]
    papers += [paper(301, "net"), paper(30, "x x x"), paper(20, "nets")]
    data, said = run(papers, "bert2chunk", "--max-phrase-words", 2, "--shard-size", "4kB")
    assert data.index["key"].to_pylist() == ["0", "1", "3"]
    assert "dropped documents of fewer than 20 or more than 300 words: 2" in said
    assert "dropped documents that contain none of their keyphrases: 1" in said
    assert "without a keyphrase within --max-token and --max-phrase-words: 1" in said


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("parse", [openkp.parse, kp20k.parse])
def test_all_three_stages_give_one_dataset(run, tiny, name, parse):
    papers = [
        {"title": "Deep nets", "abstract": f"a net learns {FILLER}", "keyword": keyword}
        for keyword in ("deep net;learn", "absent", "nets")
    ]
    raw, engine = PAGES if parse is openkp.parse else papers, Tokenizer.load(str(tiny)).engine
    words = prepared(raw, parse)
    cache = [cached_record(each, engine, name, True, stems=raw is papers) for each in words]
    first, *others = (run(stage, name)[0] for stage in (raw, words, cache))
    for other in others:
        fields = {*other[0], "doc_words", *({"phrase_list", "keyphrases"} & cache[0].keys())}
        assert other.info == first.info and other.index == first.index
        assert plain(list(other.select_fields(fields))) == plain(list(first.select_fields(fields)))


def test_texts_are_read_on_request_and_every_option_is_recorded(run, tmp_path):
    data, _ = run(PAGES, "bert2rank", "--max-token", 3, "--max-phrase-words", 2, "--mode", "DEV")
    assert "doc_words" not in data[0]
    assert data.select_fields(["doc_words", "phrase_list", "keyphrases"]).get(PAGES[0]["url"]) == {
        "__key__": PAGES[0]["url"],
        "__index__": 0,
        "doc_words": ["Deep", "nets"],
        "phrase_list": ["deep", "nets", "deep nets"],
        "keyphrases": [["deep", "nets"], ["deep"]],
    }
    assert json.loads((tmp_path / "out0" / "shardpipe.json").read_text())["options"] == {
        "model_class": "bert2rank",
        "dataset": "openkp",
        "mode": "dev",
        "max_token": 3,
        "max_phrase_words": 2,
        "tokenizer": "tokenizer.json",
    }


def test_a_span_across_the_cut_costs_no_other_and_leaves_no_open_tag(run, tiny):
    page = {"url": "u", "doc_words": ["a"] * 4, "start_end_pos": [[[1, 3]], [[2, 2]], [[0, 0]]]}
    assert run([page], "bert2chunk", "--max-token", 3)[0][0]["spans"].tolist() == [[0, 0], [2, 2]]
    cache = cached_record(page, Tokenizer.load(str(tiny)).engine, "bert2tag", True, 3)
    for record in (page, cache | {"label": [4, 1, 2]}):
        assert run([record], "bert2tag", "--max-token", 3)[0][0]["tags"].tolist() == [4, 0, 0]


@pytest.mark.parametrize(
    ("made", "change", "arguments", "message"),
    [
        ("bert2tag", {}, ["bert2span"], "it has ['label'], but --model-class bert2span"),
        ("bert2tag", {}, ["bert2tag", "--mode", "dev"], "with --mode dev has []"),
        ("bert2span", {}, ["bert2chunk"], "that of --model-class bert2span"),
        ("bert2chunk", {}, ["bert2span"], "not a 0 or 1 per word"),
        ("bert2chunk", {}, ["bert2chunk", "--max-phrase-words", 1], "a phrase of 2 words"),
        ("bert2rank", {}, ["bert2rank", "--max-phrase-words", 2], "phrases of up to 4 words"),
        ("bert2tag", {}, ["bert2tag", "--max-token", 4], "more than --max-token 4"),
        ("bert2tag", {"tokens": ["Deep", "net"]}, ["bert2tag"], "cut after 2 tokens"),
        ("bert2tag", {"tokens": ["De"]}, ["bert2tag"], "'De' is outside the vocabulary"),
        ("bert2tag", {"tokens": ["deep"]}, ["bert2tag"], "not what --tokenizer makes"),
        ("bert2tag", {"valid_mask": [1] * 5}, ["bert2tag"], "'valid_mask' does not mark"),
        ("bert2tag", {"label": [0, 3, 0, 0]}, ["bert2tag"], "lacks its beginning"),
        ("bert2tag", {"label": [0, 5, 0, 0]}, ["bert2tag"], "label[1]"),
        ("bert2span", {"e_label": [1, 4]}, ["bert2span"], "[3, 4] does not lie within"),
        ("bert2rank", {"phrase_list": ["a"]}, ["bert2rank"], "does not number the entries"),
        ("bert2joint", {"chunk_label": [0, 1]}, ["bert2joint"], "2 entries where 10 belong"),
    ],
)
def test_a_stale_or_broken_cache_is_refused(run, tiny, made, change, arguments, message):
    engine = Tokenizer.load(str(tiny)).engine
    record = cached_record(prepared(PAGES, openkp.parse)[0], engine, made, True)
    said = run([record | change], *arguments, status=1)
    assert "in.json, line 1" in said and message in said


def test_the_name_of_a_cache_gives_the_mode_and_must_agree(run, tiny):
    engine, name = Tokenizer.load(str(tiny)).engine, "cached.bert2tag.bert.openkp.dev.json"
    cache = [
        cached_record(each, engine, "bert2tag", False) for each in prepared(PAGES, openkp.parse)
    ]
    assert run(cache, "bert2tag", name=name)[0].info["keyphrase"]["mode"] == "dev"
    assert "--model-class bert2tag, not bert2span" in run(cache, "bert2span", name=name, status=2)
    assert "--mode dev, not eval" in run(cache, "bert2tag", "--mode", "eval", name=name, status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"url": "u", "text"', "it is not JSON"),
        ('{"url": "u", "text": "a"}', "lacks the field 'KeyPhrases'"),
        ('{"text": "a", "KeyPhrases": [["a"]]}', "missing required field `url`"),
        ('{"url": "u", "KeyPhrases": [["a"]]}', "has no field 'text'"),
        ('{"url": "u", "text": 4, "KeyPhrases": [["a"]]}', "Expected `str`, got `int`"),
        ('{"url": "u", "text": "a", "KeyPhrases": "a;b"}', "no JSON list of word lists"),
        ('{"url": "u", "text": "a \\ud800", "KeyPhrases": [["a"]]}', "surrogates"),
        ('{"url": "u", "doc_words": ["a"]}', "is a pre-tokenization record"),
    ],
)
def test_a_bad_record_is_named_by_line_and_can_be_skipped(run, tmp_path, line, message):
    file = tmp_path / "pages.jsonl"
    file.write_text(f"\ufeff{json.dumps(PAGES[0])}\r\n\r\n{line}\r\n{json.dumps(PAGES[1])}")
    said = run(file, "bert2tag", status=1)
    assert "pages.jsonl, line 3" in said and message in said
    assert len(run(file, "bert2tag", "--max-errors", 1)[0]) == 2


def test_bad_sources_and_options_are_refused(run, tmp_path):
    outside = {"url": "u", "doc_words": ["a"], "start_end_pos": [[[0, 1]]]}
    assert "[0, 1] does not lie within its 1 words" in run([outside], "bert2tag", status=1)
    assert "pass --mode eval" in run([{"url": "u", "text": "a"}], "bert2tag", status=1)
    assert "holds no records" in run([], "bert2tag", status=1)
    assert "is no file" in run(tmp_path, "bert2tag", status=1)
    assert "is raw OpenKP" in run(PAGES, "bert2tag", "--dataset", "kp20k", status=2)
    bare = word_piece_tokenizer(tmp_path / "bare.json", ["[UNK]", "a"])
    assert "no token [CLS] or <s>" in run(PAGES, "bert2tag", tokenizer=bare, status=1)


def test_data_that_does_not_fit_is_refused_at_construction(run, tmp_path):
    unlabelled, _ = run([{"url": "u", "text": "a"}], "bert2tag", "--mode", "eval")
    run(PAGES, "bert2chunk"), run(PAGES, "bert2chunk", "--max-phrase-words", 2)
    for data, train, message in [
        (unlabelled, True, "has no labels"),
        (unlabelled.select_fields(["doc_words"]), False, "needs the fields"),
        (numbered(tmp_path / "other", 2), False, "no keyphrase features"),
        (sp.open([tmp_path / "out1", tmp_path / "out2"]), True, "--max-phrase-words"),
    ]:
        with pytest.raises(sp.ShardpipeError, match=message):
            sp.recipes.bert_kpe(data, train=train, batch_size=2)


def test_testing_gives_every_rank_everything_and_training_shares_it(run, monkeypatch):
    data, _ = run(PAGES * 3, "bert2tag")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")

    def ids(*arguments, **options):
        return [i for batch in batches(*arguments, **options) for i in batch[-1]]

    assert ids(data, False) == [0, 1, 2, 3, 4, 5]
    assert ids(data, False, rank=1, world_size=2) == [1, 3, 5]
    assert ids(data.take([4, 2]), False) == [4, 2]
    assert sorted(ids(data, True) + ids(data, True, rank=0)) == [0, 1, 2, 3, 4, 5]


def test_workers_give_the_same_batches_with_fresh_writable_scratch(run):
    data, _ = run(PAGES * 4, "bert2joint")
    expected = batches(data, True, 2, hidden_size=768)
    stream = sp.recipes.bert_kpe(data, train=True, batch_size=2)
    loader = sp.Loader(stream, num_workers=1)
    for executor in (loader, DataLoader(stream, batch_size=None, num_workers=1)):
        with torch.inference_mode():
            for batch, wanted in zip(executor, expected, strict=True):
                assert_same(tuple(batch), wanted)
                batch[4].fill_(1)
    loader.close()


def test_the_large_items_are_made_on_the_loaders_device(run):
    data, _ = run(PAGES, "bert2joint")
    stream = sp.recipes.bert_kpe(data, train=True, batch_size=2, hidden_size=3)
    (batch,), (expected,) = sp.Loader(stream, num_workers=0, device="meta"), batches(data, True)
    assert batch[-1] == expected[-1]
    for ours, theirs in zip(batch[:-1], expected[:-1], strict=True):
        assert ours.is_meta and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


def test_scratch_leaves_a_worker_as_its_shape_unless_written_to():
    scratch = _scratch((4, 100, 768), allocate=None)
    assert len(pickle.dumps(scratch)) < 200
    scratch[1, 2] = 1
    assert pickle.loads(pickle.dumps(scratch)).sum() == 768


@pytest.mark.parametrize(
    ("model", "special"),
    [("google-bert/bert-base-cased", (101, 102, 0)), ("FacebookAI/roberta-base", (0, 2, 1))],
)
@pytest.mark.parametrize(
    ("file", "parse", "name", "lines"),
    [
        ("kp20k/kp20k_testing.json", kp20k.parse, "bert2joint", 50),
        ("inspec/inspec_test.json", kp20k.parse, "bert2span", 100),
        ("openkp/OpenKPDev.jsonl", openkp.parse, "bert2chunk", 1),
    ],
)
def test_real_documents_equal_the_reference(run, shared, model, special, file, parse, name, lines):
    try:
        engine = Tokenizer.load(model).engine
    except sp.ShardpipeError:
        pytest.skip(f"the tokenizer of {model} cannot be had")
    file = shared / "keyphrase" / file
    data, said = run(file, name, tokenizer=model)
    dropped = sum(int(each.split(": ")[1].split()[0]) for each in said.split("dropped")[1:])
    assert len(data) + dropped == lines and dropped <= lines // 4
    words = prepared(map(json.loads, file.read_text().splitlines()), parse)[:3]
    records = [
        cached_record(each, engine, name, True, stems=parse is kp20k.parse) for each in words
    ]
    (batch,) = batches(data.take(range(len(records))), True)
    assert_same(batch, reference_batch(records, batch[-1], engine, name, True, special=special))
    assert plain(run(records, name, tokenizer=model)[0][0]) == plain(data[0])
