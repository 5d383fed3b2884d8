"""`convert keyphrase`."""

import json

import pytest

from shardpipe.sources.keyphrase import kp20k, openkp
from shardpipe.sources.tokenizer import Tokenizer
from tests.helpers import plain
from tests.keyphrase_reference import cached_record, prepared
from tests.text_corpora import CLASSES, PAGES, keyphrase_converter, word_piece_tokenizer

FILLER = "x " * 20


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return word_piece_tokenizer(tmp_path_factory.mktemp("tiny") / "tokenizer.json")


@pytest.fixture
def run(run_cli, tmp_path, tiny):
    return keyphrase_converter(run_cli, tmp_path, tiny)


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


@pytest.mark.parametrize(
    ("name", "parse"),
    [*((name, openkp.parse) for name in CLASSES), ("bert2joint", kp20k.parse)],  # which has stems
)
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
    assert "is not a file" in run(tmp_path, "bert2tag", status=1)
    assert "is raw OpenKP" in run(PAGES, "bert2tag", "--dataset", "kp20k", status=2)
    bare = word_piece_tokenizer(tmp_path / "bare.json", ["[UNK]", "a"])
    assert "no token [CLS] or <s>" in run(PAGES, "bert2tag", tokenizer=bare, status=1)
