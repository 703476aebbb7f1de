"""Build a dataset's vocabulary. `privacy.py` filters it before it enters a model file."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from capcli.config.task import CAPTIONS, QUESTIONS, Task
from capcli.errors import CapcliError
from capcli.progress import SILENT, Reporter
from capcli.text.scoring_tokens import HANGUL, UNSPACED_SCRIPTS, uses_script
from capcli.text.treebank import tokenize_treebank
from capcli.text.vocabulary import SubwordVocabulary, Vocabulary, WordVocabulary
from capcli.text.words import NON_JOINER, has_symbol, split_words

_MAX_ALTERED_FRACTION = 0.08
_MAX_SINGLETON_FRACTION = 0.2
_MAX_UNKNOWN_FRACTION = 0.03


def learn_vocabulary(
    captions: Sequence[str],
    tokenizer: str | None = None,
    min_count: int | None = None,
    reporter: Reporter = SILENT,
    task: Task = CAPTIONS,
    prompts: Sequence[str] = (),
) -> Vocabulary:
    """Build a vocabulary from the target `captions` and the input `prompts`.

    `tokenizer` is "word" or "subword". If it or `min_count` is None, it is chosen from the text.
    """
    split, keep_symbols = partial(split_words, task=task), min_count is None
    counts = Counter(word for caption in captions for word in split(caption))
    if task is QUESTIONS:
        # An out-of-vocabulary answer can never be generated, so derive `min_count` from the
        # answers.
        min_count = min_count or min(2, _choose_min_count(counts))
    counts.update(word for prompt in prompts for word in split(prompt))
    captions = [*captions, *prompts]
    if tokenizer is None and (reason := _find_reason_for_subwords(captions, counts, task)):
        reporter.note(f"Using subwords, because {reason}. --tokenizer word overrides this.")
        tokenizer = "subword"
    if tokenizer == "subword":
        size = min(8000, max(1000, sum(len(text.encode()) for text in captions) // 150))
        return SubwordVocabulary.learn(captions, size, min_count or 2)
    threshold = min_count or _choose_min_count(counts)
    # If a rare `HER2-` were out of vocabulary, a model would generate the common `HER2+` instead.
    tokens = [
        word
        for word, count in counts.items()
        if count >= threshold or (keep_symbols and has_symbol(word))
    ]
    if counts and not tokens:
        raise CapcliError(
            f"No word occurs at least {min_count} times in the training text. Lower --min-count."
        )
    return WordVocabulary(
        tokens=tuple(sorted(tokens, key=lambda word: (-counts[word], word))),
        splitter=task.name,
    )


def _find_reason_for_subwords(
    captions: Sequence[str], counts: Counter[str], task: Task
) -> str | None:
    """Return why a word vocabulary would lose too much of the text, or None if it would not."""
    if uses_script(captions, f"{UNSPACED_SCRIPTS}|{HANGUL}"):
        return "spaces do not separate words in this script"
    if task is QUESTIONS:  # answers are compared without case and punctuation
        return None
    # Ignore the initial capital and the final period, which carry no meaning.
    chunks = Counter(
        chunk for text in captions for chunk in (text[:1].lower() + text[1:]).rstrip(" .").split()
    )
    altered_count = sum(
        count
        for chunk, count in chunks.items()
        if "".join(tokenize_treebank(chunk)) != chunk.replace(NON_JOINER, "")
    )
    if altered_count > _MAX_ALTERED_FRACTION * chunks.total():
        return f"{altered_count / chunks.total():.0%} of the words have capitals or punctuation"
    singleton_count = sum(count == 1 for count in counts.values())
    if counts.total() > 1000 and singleton_count > _MAX_SINGLETON_FRACTION * counts.total():
        return f"{singleton_count / counts.total():.0%} of the words are seen only once"
    return None


def _choose_min_count(counts: Counter[str]) -> int:
    """Return the papers' minimum count of 5, lowered until few words are out of vocabulary."""
    for min_count in (5, 4, 3, 2):
        if (
            sum(count for count in counts.values() if count < min_count)
            <= _MAX_UNKNOWN_FRACTION * counts.total()
        ):
            return min_count
    return 1
