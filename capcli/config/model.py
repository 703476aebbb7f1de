"""Model architecture options, and the model configurations that model files store."""

from typing import Annotated, Literal, Self

from pydantic import Field

from capcli.config.options import FrozenModel, Help, Options
from capcli.config.task import CAPTIONS, QUESTIONS, Task
from capcli.limits import MAX_QUESTION_CHARACTERS

# Import paths instead of classes, so that listing the decoders does not import torch.
DECODERS = {
    "soft": "capcli.models.decoders.soft:SoftAttention",
    "hard": "capcli.models.decoders.hard:HardAttention",
    "show-and-tell": "capcli.models.decoders.show_and_tell:ShowAndTell",
    "seq2seq": "capcli.models.decoders.seq2seq:Seq2Seq",
    "transformer": "capcli.models.decoders.transformer:Transformer",
}

DATASET_DEPENDENT_DEFAULT = "depends on the dataset"


class ModelOptions(Options):
    panel = "Model"

    decoder: Annotated[
        str,
        Help("Decoder architecture.", "soft; transformer for reports on cases", choices=DECODERS),
    ] = "soft"
    cell: Annotated[
        Literal["lstm", "gru", "rnn"], Help("Recurrent cell type of an RNN decoder.")
    ] = "lstm"
    layers: Annotated[
        int, Help("Number of decoder layers.", "1; 2 for the transformer"), Field(ge=1, le=4)
    ] = 1
    width: Annotated[
        int,
        Help("Model width: the size of embeddings and hidden states.", DATASET_DEPENDENT_DEFAULT),
        Field(ge=8, le=4096, multiple_of=8),
    ] = 256
    dropout: Annotated[
        float,
        Help("Dropout rate of the decoder's activations.", "depends on the decoder"),
        Field(ge=0, lt=1),
    ] = 0.25
    feature_dropout: Annotated[
        float,
        Help("Dropout rate of the image feature channels.", "depends on the decoder"),
        Field(ge=0, lt=1),
    ] = 0.0
    doubly_stochastic: Annotated[
        float,
        Help(
            "Weight of the doubly stochastic attention regularizer, which spreads attention over "
            "all locations."
        ),
        Field(ge=0),
    ] = 0.0
    reinforce_weight: Annotated[
        float, Help("Weight of the REINFORCE loss term of hard attention."), Field(ge=0)
    ] = 0.05
    entropy_weight: Annotated[
        float, Help("Weight of the entropy bonus of hard attention."), Field(ge=0)
    ] = 0.002


class AdapterOptions(Options):
    panel = "Adapting a pretrained model"

    rank: Annotated[int, Help("Rank of the LoRA adapters."), Field(ge=1, le=256)] = 8
    prompt: Annotated[
        str,
        Help(
            "Text prompt for each image. It follows the question, if there is one.",
            "the model's prompt",
        ),
        Field(max_length=MAX_QUESTION_CHARACTERS),
    ] = ""


class _TaskConfig(FrozenModel):
    questions: bool = False

    @property
    def task(self) -> Task:
        return QUESTIONS if self.questions else CAPTIONS


class ModelConfig(_TaskConfig, ModelOptions):
    """The stored configuration of a model that is trained from scratch."""

    views: int = 1  # maximum views per training case; each view index has an embedding

    def build_prompt(self, question: str, prompt: str | None = None) -> str:
        """Return the text input for an image: only `question`, since `prompt` does not apply."""
        return question


class AdapterConfig(_TaskConfig):
    """The configuration of a pretrained model, as stored in its adapter file."""

    decoder: Literal["lora"] = "lora"
    rank: int  # 0 means the base model without adapters
    prompt: str

    @classmethod
    def from_task(cls, task: Task) -> Self:
        """Create the config of the base model without adapters, with `task`'s default prompt."""
        return cls(rank=0, prompt=task.prompt, questions=task is QUESTIONS)

    def build_prompt(self, question: str, prompt: str | None = None) -> str:
        """Return the text input for an image: `question`, then `prompt` or the stored prompt."""
        parts = question, self.prompt if prompt is None else prompt
        return "\n".join(part for part in parts if part)
