import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import needs_java, tokenize_with_coco

from capcli.config.task import CAPTIONS, QUESTIONS
from capcli.progress import SILENT
from capcli.text.scoring_tokens import SCORING_TOKENIZERS
from capcli.text.treebank import join_tokens, tokenize_treebank
from capcli.text.vocabulary import RESERVED_COUNT, UNKNOWN, SubwordVocabulary, WordVocabulary
from capcli.text.vocabulary_builder import learn_vocabulary

EDGE_CASES = [
    "A man's dog can't, won't and cannot (ever) [go] {there}.",
    "A U.S. flag at 5 p.m. on St. Mary's Ave. in Washington, D.C.",
    'A sign: "No. 5" costs $3.50, or 50% off & more; AT&T, b&w, m&m\'s',
    "A 1/2 cup, 3-4 people, 10:30am, 1,000 cats, 4x4, 3rd, 1950's, '60s",
    "A rock 'n' roll o'clock ma'am y'all 'em dogs' bone 'hello' IT'S DON'T",
    "A café naïve “quoted” ‘single’ dog’s – dash — em… end 😀 £5 ½",
    "A dog...running--fast - slow!!! what?! black/white w/ t-shirt/pants",
    "A dog.A cat,a bird;a fish:one.two e.g. etc. vs. Mr. T. Rex gonna",
    "A 5'10\" man 5ft. 3.5mm 2.5-inch -5 .5 30° &amp; 1.jpg www.example.com me@x.org #tag :)",
    "A T1/T2 C5-C6 p<0.05 Ki-67 HER2+ (3+) 10%-20% plan B.",
    "A گربه می\u200cخوابد",
    "A 문장입니다. Привет, мир! l'eau O'Neil's isn't",
]
REPORTS = [
    f"Heart size is normal. Mass of {n}.5 cm, Ki-67 at {n}%. No effusion." for n in range(30)
]
KOREAN = ["개가 공원에서 뛰고 있다.", "위 점막에 만성 염증이 관찰됩니다."]
CHINESE = ["一只狗在草地上奔跑。", "两个孩子在海边玩耍。"]


@pytest.fixture(scope="module")
def subwords():
    return SubwordVocabulary.learn(REPORTS + KOREAN * 3 + CHINESE * 3, 600, 2)


@needs_java
def test_treebank_tokens_match_coco_caption():
    assert [" ".join(tokenize_treebank(text)) for text in EDGE_CASES] == tokenize_with_coco(
        [EDGE_CASES]
    )[0]


@needs_java
def test_treebank_tokens_match_coco_caption_on_real_text(real_data):
    coco = json.loads((real_data / "text/coco_captions_val2017.json").read_bytes())["annotations"]
    flickr = (real_data / "flickr8k/Flickr8k.token.txt").read_text("utf-8").splitlines()
    corpora = [[entry["caption"] for entry in coco], [line.split("\t")[1] for line in flickr]]
    for texts, expected in zip(corpora, tokenize_with_coco(corpora), strict=True):
        matches = [tokenize_treebank(a) == b.split() for a, b in zip(texts, expected, strict=True)]
        assert sum(matches) >= 0.999 * len(matches)


@given(st.text())
def test_scoring_tokens_contain_no_whitespace(text):
    for tokenize in SCORING_TOKENIZERS.values():
        assert all(token.split() == [token] for token in tokenize(text))


@given(st.lists(st.sampled_from(["man", "do", "n't", "'s", "-lrb-", "t-shirt", "3.5", "&"])))
def test_join_tokens_round_trips(tokens):
    assert tokenize_treebank(join_tokens(tokens)) == tokens


@given(st.text() | st.sampled_from([*REPORTS, *KOREAN, *CHINESE, "<end> <pad>"]))
def test_subwords_round_trip_any_text(subwords, text):
    ids = subwords.encode(text)
    assert subwords.decode(ids) == text
    assert all(RESERVED_COUNT <= i < subwords.size for i in ids)


def test_subwords_round_trip_real_reports(real_data):
    lines = (real_data / "text/iu_xray_reports.txt").read_text("utf-8").splitlines()
    vocabulary = learn_vocabulary(lines[:500], None, None, SILENT)
    assert [vocabulary.decode(vocabulary.encode(line)) for line in lines] == lines


def test_subword_spans_are_whole_words_or_characters(subwords):
    def decode_words(text):
        return [word for word, _ in subwords.decode_word_spans(subwords.encode(text))]

    assert decode_words("Unheard-of 고양이가 잔다.") == ["Unheard-of", "고양이가", "잔다."]
    assert decode_words("猫睡觉") == ["猫", "睡", "觉"]


@pytest.mark.parametrize(
    ("captions", "expected_kind"),
    [
        (["A dog runs on the grass."] * 9, "word"),
        *((c, "subword") for c in (REPORTS, KOREAN, CHINESE)),
    ],
)
def test_default_tokenizer_depends_on_text(captions, expected_kind):
    assert learn_vocabulary(captions, None, None, SILENT).kind == expected_kind


def test_rare_words_encode_as_unknown():
    vocabulary = learn_vocabulary(["a dog", "a dog", "a cat"], "word", 2, SILENT)
    assert vocabulary.tokens == ("a", "dog")
    assert vocabulary.encode("A cat.") == [RESERVED_COUNT, UNKNOWN]


COMMON_CAPTIONS = ["a dog runs on the grass"] * 500


@pytest.mark.parametrize("task", [CAPTIONS, QUESTIONS])
@pytest.mark.parametrize(
    "text",
    [
        *("HER2-", "HER2+", "5–10 mm", "5 - 10 mm", "€5", "£5", "CD20(-)", "<5 mm", "-5", "pT1a"),
        *("5 mM", "50%", "½ cup", '12" pizza', "grade 1, 2", "a man's dog can't", "😀 dog"),
        *("no effusion. pneumothorax", "mass? cyst"),
    ],
)
def test_word_vocabulary_round_trips_symbols_and_case(text, task):
    vocabulary = learn_vocabulary(COMMON_CAPTIONS + [text] * 5, None, None, SILENT, task)
    assert vocabulary.kind == "word" and vocabulary.decode(vocabulary.encode(text)) == text


@pytest.mark.parametrize("word", ["HER2-", "5–10", "€5", "CD20(-)"])
def test_rare_word_with_symbol_is_retained(word):
    vocabulary = learn_vocabulary([*COMMON_CAPTIONS, f"A dog {word}."], None, None, SILENT)
    assert vocabulary.decode(vocabulary.encode(f"A dog {word}.")) == f"a dog {word}"


def test_persian_word_with_non_joiner_is_one_token():
    text = "گربه می\u200cخوابد"
    vocabulary = learn_vocabulary([text] * 9, None, None, SILENT)
    assert len(vocabulary.encode(text)) == 2 and vocabulary.decode(vocabulary.encode(text)) == text


def test_version_1_vocabulary_uses_legacy_splitting():
    vocabulary = WordVocabulary(tokens=("her2", ",", "$", "5", "\u200c"))
    assert vocabulary.encode("HER2-, €5\u200c5") == [4, 5, 6, 7, 8, 7]
