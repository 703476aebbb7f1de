"""Load a model from its file, or a pretrained model without adapters from `hf:NAME`."""

from pathlib import Path

from capcli.config.model import AdapterConfig
from capcli.config.recipe import HF_PREFIX, EncoderChoice
from capcli.config.task import CAPTIONS
from capcli.dataset.training_images import TrainingImages
from capcli.features.encoders.hub import Repository
from capcli.features.provider import Environment
from capcli.models.decoders.pretrained import PretrainedDecoder
from capcli.models.language_model import LanguageModel
from capcli.models.model_file import MAX_REPLY_LENGTH, Model, ModelHeader
from capcli.workspace.layout import ModelSource


def load_model(source: ModelSource, environment: Environment) -> Model:
    if str(source).startswith(HF_PREFIX):
        return _load_base_model(build_encoder_choice(str(source), environment), environment)
    return Model.load(Path(source), environment)


def build_encoder_choice(name: str, environment: Environment) -> EncoderChoice:
    return EncoderChoice(encoder=name, encoder_weights=environment.encoder_weights)


def _load_base_model(choice: EncoderChoice, environment: Environment) -> Model:
    """Load a pretrained vision-language model for captioning, without adapters."""
    from capcli.features.encoders.network import GridNetwork  # timm is slow to import

    repository = Repository.find(choice)
    base = LanguageModel.load(repository, environment)
    network = GridNetwork(choice, repository.revision)
    header = ModelHeader(
        config=AdapterConfig.from_task(CAPTIONS),
        recipe=network.recipe.copy_with_precision(environment.runtime.precision),
        language_hash=base.weights_hash,
        longest_caption=MAX_REPLY_LENGTH,
        dataset="",
        fingerprint="",
    )
    decoder = PretrainedDecoder(base, rank=0).eval()
    no_images = TrainingImages.from_records([])
    return Model(
        header, decoder, no_images, base=base, network=network, validation_images=no_images
    )
