"""A predictor that needs no model, for tests of what `caption` reads and writes."""

from pathlib import Path
from types import SimpleNamespace

from PIL import Image

from capcli.api.caption import Captioner
from capcli.config.decoding import SearchDefaults
from capcli.errors import ImageError
from capcli.inference.predictions import Caption, Prediction


class FakePredictor:
    """Captions `x.png` as "<model_name> sees x". A file that contains `junk` is unreadable."""

    input_type, is_pretrained = "images", False
    runtime = SimpleNamespace(precision="fp32")
    search_defaults = SearchDefaults(length_penalty=1)

    def __init__(self):
        self.model_name = "model"
        self.models = [SimpleNamespace(compute_digest=lambda: self.model_name)]
        self.captioned_names = []
        self.callbacks = {}  # by file name; each is called once, before that file is captioned

    def check_options(self, decoding, attention):
        pass

    def predict(self, queries, decoding, attention):
        for query in queries:
            path = Path(query.image[0])
            self.callbacks.pop(path.name, lambda: None)()
            if not path.exists() or (path.is_file() and path.read_bytes() == b"junk"):
                yield Prediction(query.image, [], ImageError(path, "unreadable"))
            else:
                self.captioned_names.append(path.name)
                yield Prediction(query.image, [Caption(f"{self.model_name} sees {path.stem}", -1)])


def install_fake_predictor(monkeypatch):
    predictor = FakePredictor()
    monkeypatch.setattr(Captioner, "load", lambda *_, **__: Captioner(predictor))
    return predictor


def raise_interrupt():
    raise KeyboardInterrupt


def create_files(contents_by_name):
    """Create files below the working directory. None stands for a color noise image."""
    for name, contents in contents_by_name.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if contents is None:
            Image.merge("RGB", [Image.effect_noise((32, 24), 60) for _ in "RGB"]).save(name)
        else:
            Path(name).write_text(contents, encoding="utf-8")
