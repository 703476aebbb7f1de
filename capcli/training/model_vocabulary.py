"""Derive a model's vocabulary from its dataset's, which may hold private tokens."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial

from capcli.config.training import RunConfig
from capcli.dataset.dataset_file import Dataset
from capcli.dataset.duplicates import label_connected_records
from capcli.errors import format_truncated_list
from capcli.models.model_file import Model
from capcli.progress import Reporter
from capcli.text.chat import ChatVocabulary
from capcli.text.privacy import MAX_TOKEN_DIGITS, PrivacyFilter, choose_min_groups
from capcli.text.vocabulary import UNKNOWN, Vocabulary, WordVocabulary

UNFILTERED_VOCABULARY_WARNING = (
    "This model's vocabulary comes from capcli 0.2.0 or earlier, and may hold names and numbers "
    "from its training text. Train a new model from scratch before you share it."
)


def build_vocabulary(config: RunConfig, dataset: Dataset, reporter: Reporter) -> Vocabulary:
    """Return the vocabulary of a model that is trained from scratch."""
    if not config.filters_vocabulary:  # a run that an earlier release started
        return dataset.vocabulary
    privacy_filter = _create_filter(dataset, reporter)
    vocabulary = privacy_filter.filter_vocabulary(dataset.vocabulary)
    if removed_count := len(set(dataset.vocabulary.tokens) - set(vocabulary.tokens)):
        reporter.note(
            f"{removed_count:,} of the dataset's {len(dataset.vocabulary.tokens):,} tokens occur "
            f"in fewer than {privacy_filter.min_groups} training groups or have more than "
            f"{MAX_TOKEN_DIGITS} digits. The model spells them from smaller pieces, so that its "
            "file does not list them."
        )
    return vocabulary


def extend_vocabulary(
    initial_model: Model, dataset: Dataset, reporter: Reporter
) -> Vocabulary | ChatVocabulary:
    """Return `initial_model`'s vocabulary with the dataset's new words. Subwords need none."""
    vocabulary = initial_model.vocabulary
    if initial_model.header.has_unfiltered_vocabulary:
        reporter.note(UNFILTERED_VOCABULARY_WARNING)
    if (
        not isinstance(vocabulary, WordVocabulary)
        or initial_model.header.fingerprint == dataset.header.fingerprint
    ):
        return vocabulary
    privacy_filter = _create_filter(dataset, reporter)
    counts = Counter(w for _, text in privacy_filter.texts for w in vocabulary.split_words(text))
    new_words = [
        word
        for word, _ in counts.most_common()
        if not vocabulary.has_word(word.lower()) and _is_representable(dataset.vocabulary, word)
    ]
    extended = privacy_filter.extend_vocabulary(vocabulary, new_words)
    added_words = [t for t in extended.tokens[len(vocabulary.tokens) :] if t in counts]
    if added_words:
        reporter.note(
            f"Adding {len(added_words):,} words to the model's vocabulary: "
            f"{format_truncated_list(added_words)}."
        )
    if spelled_count := len(new_words) - len(added_words):
        reporter.note(f"{spelled_count:,} rare new words are spelled from smaller pieces.")
    return extended


def create_target_encoder(
    vocabulary: Vocabulary | ChatVocabulary, dataset: Dataset
) -> Callable[[str], list[int]]:
    """Return the encoder of training targets. Words below `--min-count` stay unknown."""
    if not isinstance(vocabulary, WordVocabulary):
        return vocabulary.encode
    return partial(
        vocabulary.encode, may_spell=cache(partial(_is_representable, dataset.vocabulary))
    )


def _is_representable(vocabulary: Vocabulary, word: str) -> bool:
    return UNKNOWN not in vocabulary.encode(word)


def _create_filter(dataset: Dataset, reporter: Reporter) -> PrivacyFilter:
    records = dataset.get_split("train")
    labels = label_connected_records(records).tolist()
    texts = [
        (label, text)
        for label, record in zip(labels, records, strict=True)
        for text in (*record.captions, record.question)
        if text
    ]
    if dataset.header.settings.get("min_count") == 1:
        reporter.note(
            f"The dataset {dataset.name} was preprocessed with --min-count 1, so the model file "
            "lists rare words too, including any names."
        )
        return PrivacyFilter(texts, min_groups=1)
    return PrivacyFilter(texts, choose_min_groups(len(set(labels))))
