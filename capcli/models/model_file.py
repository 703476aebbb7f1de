"""A trained model, and the single file that stores it for inference."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from capcli.config.decoding import SearchDefaults
from capcli.config.model import AdapterConfig, ModelConfig
from capcli.config.options import FrozenModel
from capcli.config.recipe import Recipe
from capcli.config.task import Task
from capcli.dataset.duplicates import stack_hashes
from capcli.dataset.training_images import TrainingImages, TrainingProvenance
from capcli.errors import CapcliError, DamagedFileError
from capcli.features.encoders.backbone import Weights, hash_tuned_weights
from capcli.features.encoders.hub import Repository
from capcli.features.provider import Environment
from capcli.features.store.weights import resolve_weights_path
from capcli.models.decoders import get_decoder_class
from capcli.models.decoders.base import ScratchDecoder
from capcli.models.decoders.interface import TrainableDecoder, get_trainable_state
from capcli.models.decoders.pretrained import PretrainedDecoder
from capcli.models.language_model import LanguageModel
from capcli.models.ood_detection import OODDetector
from capcli.models.tensor_file import read_tensors, write_tensors
from capcli.progress import SILENT, Reporter
from capcli.text.chat import ChatVocabulary
from capcli.text.vocabulary import Vocabulary
from capcli.workspace.layout import Workspace

if TYPE_CHECKING:
    from capcli.features.encoders.network import GridNetwork

MAX_REPLY_LENGTH = 256  # in tokens, for a pretrained model without adapters for the task
_ENCODER_PREFIX, _OOD_DETECTOR_PREFIX = "encoder/", "familiarity/"


class ModelHeader(FrozenModel):
    """A model file's metadata, sufficient to rebuild the decoder and extract its features."""

    config: ModelConfig | AdapterConfig
    recipe: Recipe  # for adapters, also identifies the pretrained model
    vocabulary: Vocabulary | None = None  # None for a pretrained model, which has a tokenizer
    language_hash: str | None = None  # hash of the frozen weights that the adapters modify
    longest_caption: int  # maximum length of the training captions, in tokens
    dataset: str
    fingerprint: str
    search: SearchDefaults | None = None
    vocabulary_is_shareable: bool = False  # built without private tokens, or from public text
    terms: tuple[str, ...] = ()  # terms of use, including those inherited from initial models

    @property
    def has_unfiltered_vocabulary(self) -> bool:
        return self.vocabulary is not None and not self.vocabulary_is_shareable

    @classmethod
    def read(cls, path: Path) -> ModelHeader:
        return _read_model_file(path)[0]

    def build_decoder(self) -> ScratchDecoder:
        """Build a randomly initialized decoder with this header's architecture."""
        assert isinstance(self.config, ModelConfig) and self.vocabulary
        decoder_type = get_decoder_class(self.config.decoder)
        return decoder_type(
            self.config, self.recipe.width, self.vocabulary.size, self.recipe.pooled
        )


@dataclass(frozen=True)
class Model:
    """A decoder, its vocabulary and the recipe of its input features."""

    header: ModelHeader
    decoder: TrainableDecoder
    training_images: TrainingImages
    tuned_weights: Weights = field(default_factory=dict)  # encoder weights changed by fine-tuning
    base: LanguageModel | None = None  # the language model, for a pretrained model
    network: GridNetwork | None = None  # the encoder, if it was loaded together with `base`
    ood_detector: OODDetector | None = None
    validation_images: TrainingImages | None = None  # see `TrainingProvenance`

    @property
    def vocabulary(self) -> Vocabulary | ChatVocabulary:
        vocabulary = self.base.vocabulary if self.base else self.header.vocabulary
        assert vocabulary
        return vocabulary

    @property
    def is_base_model(self) -> bool:
        """Whether this is a pretrained model without adapters."""
        return isinstance(self.header.config, AdapterConfig) and not self.header.config.rank

    @property
    def vocabulary_source(self) -> str:
        return self.header.recipe.choice.encoder if self.base else self.header.dataset

    @property
    def task(self) -> Task:
        return self.header.config.task

    @property
    def search_defaults(self) -> SearchDefaults:
        return self.header.search or SearchDefaults(length_penalty=self.task.length_penalty)

    @property
    def origin(self) -> TrainingProvenance:
        dataset, fingerprint = self.header.dataset, self.header.fingerprint
        return TrainingProvenance(
            dataset, fingerprint, self.training_images, self.validation_images
        )

    @classmethod
    def load(cls, path: Path, environment: Environment | None = None) -> Model:
        """Load a model file. Adapters use `environment` to locate their pretrained model.

        Raises:
            DamagedFileError: If the file is corrupt or its tensors do not match its header.
            CapcliError: If it is not a model file, or the pretrained weights differ from those that
                the adapters were trained on.
        """
        header, tensors = _read_model_file(path)
        with torch.random.fork_rng([]):  # preserve the caller's random state
            if isinstance(header.config, AdapterConfig):
                base = _load_language_model(header, environment or Environment(Workspace()))
                decoder: TrainableDecoder = PretrainedDecoder(base, header.config.rank)
            else:
                base, decoder = None, header.build_decoder()
        with _convert_parse_errors(path):
            training_images = _pop_images(tensors, "training")
            has_validation = "validation_images" in tensors
            validation_images = _pop_images(tensors, "validation") if has_validation else None
            encoder_names = [name for name in tensors if name.startswith(_ENCODER_PREFIX)]
            encoder_weights = {
                name.removeprefix(_ENCODER_PREFIX): tensors.pop(name) for name in encoder_names
            }
            detector_names = [_OOD_DETECTOR_PREFIX + name for name in OODDetector._fields]
            detector = (
                OODDetector(*map(tensors.pop, detector_names))
                if detector_names[0] in tensors
                else None
            )
            if tensors.keys() != get_trainable_state(decoder).keys():
                raise KeyError("the file's tensor names differ from the decoder's")
            decoder.load_state_dict(tensors, strict=False)
        return cls(
            header,
            decoder.eval(),
            training_images,
            encoder_weights,
            base,
            None,
            detector,
            validation_images,
        )

    def save(self, path: Path) -> None:
        tensors = get_trainable_state(self.decoder) | _dump_images(self.training_images, "training")
        if self.validation_images is not None:
            tensors |= _dump_images(self.validation_images, "validation")
        tensors |= {
            f"{_ENCODER_PREFIX}{name}": weight for name, weight in self.tuned_weights.items()
        }
        if self.ood_detector:
            tensors |= {
                _OOD_DETECTOR_PREFIX + name: tensor
                for name, tensor in self.ood_detector._asdict().items()
            }
        header = self.header.model_dump(mode="json")
        header["recipe"]["tuned_hash"] = hash_tuned_weights(self.tuned_weights)
        write_tensors(path, "model", header, tensors)

    def compute_digest(self) -> str:
        """Return a hash that is equal for models that generate the same text."""
        header = self.header.model_dump_json(exclude={"vocabulary_is_shareable", "terms"})
        digest = hashlib.sha256(header.encode())
        for tensor in get_trainable_state(self.decoder).values():
            digest.update(tensor.detach().cpu().float().contiguous().numpy().data)
        return digest.hexdigest()

    def check_input_type(self, recipe: Recipe, dataset: str) -> None:
        """Raise `CapcliError` unless the model accepts the input type of `dataset`.

        Images can be encoded again with any recipe, but input types are not interchangeable, and
        feature files must match the model's recipe.
        """
        expected, actual = (
            str(r) if r.input_type == "feature files" else r.input_type
            for r in (self.header.recipe, recipe)
        )
        if expected != actual:
            raise CapcliError(
                f"The model reads {expected}, and the dataset {dataset} holds {actual}. "
                "Name another model or dataset."
            )

    def adapt_to_task(self, task: Task, reporter: Reporter = SILENT) -> Model:
        """Return a model for `task`, or raise `CapcliError` if this one cannot perform it.

        A pretrained model supports both tasks. Adapters trained for one task degrade the other, so
        they are disabled for it.
        """
        if self.task is task:
            return self
        if self.base is None:
            raise CapcliError(
                f"The model trained on {self.header.dataset} {self.task.capability}, and this "
                f"needs one that {task.capability}. Use `{self.task.command}`, or name another "
                "--model."
            )
        if not self.is_base_model:
            reporter.note(
                f"These adapters are for {self.task.name}, so {self.header.recipe.choice.encoder} "
                "runs without adapters."
            )
        changes = {
            "config": AdapterConfig.from_task(task),
            "longest_caption": MAX_REPLY_LENGTH,
            "search": None,
        }
        decoder = PretrainedDecoder(self.base, rank=0).eval()
        return replace(self, header=self.header.model_copy(update=changes), decoder=decoder)


def _dump_images(images: TrainingImages, prefix: str) -> dict[str, Tensor]:
    return {
        f"{prefix}_images": torch.tensor(images.short_keys),
        f"{prefix}_hashes": torch.tensor(stack_hashes(images.hashes)),
    }


def _pop_images(tensors: dict[str, Tensor], prefix: str) -> TrainingImages:
    hashes = tensors.pop(f"{prefix}_hashes", torch.zeros(0)).numpy()
    return TrainingImages(tensors.pop(f"{prefix}_images").numpy(), tuple(map(bytes, hashes)))


def _read_model_file(path: Path) -> tuple[ModelHeader, dict[str, Tensor]]:
    fields, tensors = read_tensors(path, "model")
    with _convert_parse_errors(path):
        return ModelHeader.model_validate(fields), tensors


@contextmanager
def _convert_parse_errors(path: Path) -> Iterator[None]:
    """Raise `DamagedFileError` for an invalid header or invalid tensors in `path`."""
    try:
        yield
    except (ValueError, KeyError, RuntimeError) as error:
        raise DamagedFileError(f"{path} does not contain a model that capcli can load.") from error


def _load_language_model(header: ModelHeader, environment: Environment) -> LanguageModel:
    recipe = header.recipe
    choice = resolve_weights_path(environment.store, recipe, environment.encoder_weights)
    base = LanguageModel.load(Repository.find(choice, recipe.revision), environment)
    if base.weights_hash != header.language_hash:
        raise CapcliError(
            f"The local weights of {recipe.choice.encoder} differ from those that the adapters "
            "were trained on, so the captions would be wrong. Specify the original weights with "
            "--encoder-weights, or train again."
        )
    return base
