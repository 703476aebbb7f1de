"""Caption decoders. `capcli.config.model.DECODERS` is their registry.

Shapes: B images, K captions or beams per image, N = B * K, T tokens, L locations,
D feature width, H model width, V vocabulary.
"""

from pkgutil import resolve_name

from capcli.config.model import DECODERS
from capcli.models.decoders.base import ScratchDecoder


def get_decoder_class(name: str) -> type[ScratchDecoder]:
    return resolve_name(DECODERS[name])
