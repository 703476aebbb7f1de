"""`Answerer`: answers to questions about an image."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from capcli.api.keywords import expand_method_options
from capcli.api.loading import PredictorWrapper
from capcli.api.questions import validate_question
from capcli.config.decoding import DecodingConfig
from capcli.config.inference import AnswerOptions
from capcli.config.recipe import STARTER_BASE
from capcli.config.task import QUESTIONS
from capcli.inference.predictions import CaseInput, Prediction, Query
from capcli.media.attention import Attention
from capcli.text.vocabulary import UNKNOWN


@dataclass(frozen=True)
class Answer:
    """A model's answer to one question."""

    text: str
    log_prob: float
    choices: dict[str, float]  # probabilities, normalized over the choices
    unknown: list[str]  # out-of-vocabulary words of the question and the choices
    attention: Attention | None = field(default=None, repr=False)
    is_cut: bool = field(default=False, repr=False)  # truncated at the maximum length
    unfamiliar: bool | None = None  # whether the image is out-of-distribution

    def to_json(self) -> dict[str, Any]:
        """Return the JSON fields that `capcli ask` and `POST /ask` have in common."""
        fields = {"answer": self.text, "log_prob": self.log_prob, "unfamiliar": self.unfamiliar}
        return fields | ({"choices": self.choices} if self.choices else {})


class Answerer(PredictorWrapper):
    """A question-answering model or an ensemble, loaded once for any number of questions."""

    task, fallback = QUESTIONS, STARTER_BASE

    @expand_method_options(AnswerOptions)
    def ask(self, image: CaseInput, options: AnswerOptions) -> Answer:
        """Generate an answer, or select the most probable of `choices`.

        Args:
            image: One image, in any form that `Captioner.caption` accepts. A list or a directory
                is the views of one case.
            question: The question text.
            choices: Candidate answers. If empty, the answer is generated.
            attention: Whether to include attention maps in the result.

        Raises:
            CapcliError: The image is unreadable, or the question or an option is invalid.
        """
        query, decoding = create_question_query(image, options)
        (prediction,) = self.predictor.predict([query], decoding, options.attention)
        return self.create_answer(query, prediction)

    def create_answer(self, query: Query, prediction: Prediction) -> Answer:
        """Convert `prediction` to an `Answer`, normalizing probabilities over the choices."""
        best, log_probs = (
            prediction.best,
            {caption.text: caption.log_prob for caption in prediction.captions},
        )
        log_total = np.logaddexp.reduce(list(log_probs.values()))
        probabilities = {text: float(np.exp(log_probs[text] - log_total)) for text in query.choices}
        words = dict.fromkeys(" ".join([query.question, *query.choices]).split())
        encode = self.predictor.vocabulary.encode_without_spelling
        unknown_words = [word for word in words if UNKNOWN in encode(word)]
        return Answer(
            best.text,
            best.log_prob,
            probabilities,
            unknown_words,
            best.attention,
            best.is_cut,
            prediction.unfamiliar,
        )


def create_question_query(image: CaseInput, options: AnswerOptions) -> tuple[Query, DecodingConfig]:
    """Return the validated query and its decoding configuration, or raise `UsageError`."""
    decoding = DecodingConfig.from_options(options)
    question, choices = validate_question(options.question, options.choices, decoding)
    return Query(image, question, choices), decoding
