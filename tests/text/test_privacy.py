"""A model's vocabulary lists no private token, and still spells every training text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capcli.config.task import CAPTIONS, QUESTIONS
from capcli.text.privacy import PrivacyFilter, choose_min_groups
from capcli.text.vocabulary import RESERVED_COUNT, UNKNOWN
from capcli.text.vocabulary_builder import learn_vocabulary

COMMON_TEXTS = [(group, "the tumor is HER2+ and 5 mm wide") for group in range(40)]


def build_vocabularies(texts, tokenizer, task=CAPTIONS):
    original = learn_vocabulary([text for _, text in texts], tokenizer, task=task)
    min_groups = choose_min_groups(len({group for group, _ in texts}))
    return original, PrivacyFilter(texts, min_groups).filter_vocabulary(original)


def list_tokens(vocabulary):
    return [
        vocabulary.decode([token_id]).strip() for token_id in range(RESERVED_COUNT, vocabulary.size)
    ]


@pytest.mark.parametrize("tokenizer", ["word", "subword"])
@pytest.mark.parametrize(("group_count", "is_token"), [(1, False), (4, False), (5, True)])
def test_token_frequency_counts_groups_not_occurrences(tokenizer, group_count, is_token):
    texts = COMMON_TEXTS + [(index % group_count, "the kowalczyk tumor") for index in range(50)]
    original, filtered = build_vocabularies(texts, tokenizer)
    assert "kowalczyk" in list_tokens(original)
    fragments = [token for token in list_tokens(filtered) if token in "kowalczyk"]
    assert max(map(len, fragments)) == (9 if is_token else 1)
    assert filtered.decode(filtered.encode("the kowalczyk tumor")) == "the kowalczyk tumor"


@pytest.mark.parametrize("tokenizer", ["word", "subword"])
@pytest.mark.parametrize("number", ["88213377", "555-014-2987", "03/14/1961", "٨٨٢١٣٣٧٧"])
def test_long_number_is_filtered_even_if_in_every_group(tokenizer, number):
    _, filtered = build_vocabularies([(group, f"call {number}") for group in range(40)], tokenizer)
    assert max(sum(map(str.isdigit, token)) for token in list_tokens(filtered)) <= 3
    assert filtered.decode(filtered.encode(f"call {number}")) == f"call {number}"


@pytest.mark.parametrize("task", [CAPTIONS, QUESTIONS])
@pytest.mark.parametrize("word", ["HER2-", "5–10", "€5", "CD20(-)", ".5", "##1"])
def test_rare_word_with_symbol_is_spelled_exactly(word, task):
    text = f"the tumor is {word} and wide"
    _, filtered = build_vocabularies([*COMMON_TEXTS, (0, text)], "word", task)
    ids = filtered.encode(text)
    assert word not in list_tokens(filtered) and filtered.decode(ids) == text
    assert [displayed for displayed, _ in filtered.decode_word_spans(ids)] == text.split()
    exported = "".join(filtered.list_token_bytes()[token_id - RESERVED_COUNT] for token_id in ids)
    assert exported.encode("latin-1").decode().strip() == text


def test_rare_word_is_spelled_from_public_runs():
    _, filtered = build_vocabularies([*COMMON_TEXTS, (0, "HER2-")], "word")
    assert [filtered.decode([i]) for i in filtered.encode("HER2-")] == ["HER", "2", "-"]
    assert filtered.encode_without_spelling("HER2-") == [UNKNOWN]


def test_private_word_is_not_replaced_by_case_variant():
    _, filtered = build_vocabularies(COMMON_TEXTS + [(0, "5 mM")] * 9, "word")
    assert filtered.decode(filtered.encode("5 mM", may_spell=bool)) == "5 mM"


def test_vocabulary_without_private_tokens_is_unchanged():
    original, filtered = build_vocabularies(COMMON_TEXTS, "word")
    assert filtered == original


@given(st.lists(st.text(min_size=1), min_size=1, max_size=6), st.sampled_from(["word", "subword"]))
def test_filtering_preserves_training_texts(texts, tokenizer):
    original, filtered = build_vocabularies(list(enumerate(["a", *texts])), tokenizer)
    for text in texts:
        if UNKNOWN not in (ids := original.encode(text)):
            assert filtered.decode(filtered.encode(text)).lower() == original.decode(ids).lower()
