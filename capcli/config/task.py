"""Task definitions: captioning and visual question answering."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Task:
    """A task's display names, result fields, scorer and defaults."""

    name: Literal["captions", "questions"]
    output_noun: str  # what one model output is called
    progress_label: str  # shown on the progress bar
    capability: str  # completes the sentence "The model ..."
    command: str  # the command that runs such a model on an image
    training_commands: str
    result_fields: tuple[str, str]  # names of the id and text fields in a results file
    scorer: str  # import path of the scorer class, which is imported lazily
    monitors: tuple[str, ...]  # valid values of --monitor; the first is the default
    min_validation_records: int  # with fewer, selecting the best epoch only selects noise
    length_penalty: float
    prompt: str  # default prompt of a pretrained model; it follows any question


CAPTIONS = Task(
    name="captions",
    output_noun="caption",
    progress_label="Captioning",
    capability="writes captions",
    command="capcli caption",
    training_commands="`capcli train`",
    result_fields=("image_id", "caption"),
    scorer="capcli.evaluation.captions:CaptionScorer",
    monitors=("CIDEr-D", "BLEU-4", "ROUGE-L"),
    min_validation_records=20,
    length_penalty=0.7,
    prompt="Caption this image in a few words.",
)
QUESTIONS = Task(
    name="questions",
    output_noun="answer",
    progress_label="Answering",
    capability="answers questions",
    command="capcli ask",
    training_commands="`capcli preprocess vqa` and `capcli train`",
    result_fields=("question_id", "answer"),  # as in VQA's results
    scorer="capcli.evaluation.answers:AnswerScorer",
    monitors=("accuracy",),
    min_validation_records=100,
    length_penalty=0.0,  # selects the most probable answer
    prompt="Give a very brief answer.",
)
