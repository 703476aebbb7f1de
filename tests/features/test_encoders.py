from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import save_file
from scenes import ENCODER, render_scenes
from torch import nn
from torchvision import transforms

from capcli.config.recipe import DEFAULT_ENCODER, EncoderChoice
from capcli.errors import CapcliError
from capcli.features.encoders.batch_norm_folding import fold_batch_norms
from capcli.features.encoders.encoder import Encoder
from capcli.features.encoders.from_timm import TimmBackbone
from capcli.features.encoders.network import GridNetwork
from capcli.runtime.device import Runtime

FP32 = Runtime.select("cpu", "fp32")


def build_encoder(name=ENCODER, runtime=FP32, **choice):
    return Encoder(GridNetwork(EncoderChoice(encoder=name, **choice)), runtime)


def test_features_match_timm_in_row_major_order():
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, (6, 9, 3), np.uint8)) for _ in range(3)]
    model = timm.create_model(ENCODER, pretrained=True).eval()
    transform = transforms.Compose(
        [
            transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )
    for image, grid in build_encoder().stream(images, lambda image: image):
        expected = model.forward_features(transform(image)[None])[0].permute(1, 2, 0).detach()
        np.testing.assert_allclose(grid.reshape(7, 7, 512), expected, atol=2e-3, rtol=2e-3)


def test_equivalent_choices_have_same_recipe_unless_precision_differs():
    default_recipe = build_encoder().recipe
    assert build_encoder("resnet18", image_size=224, grid=7).recipe == default_recipe
    assert build_encoder(runtime=Runtime.select("cpu", "bf16")).recipe.name != default_recipe.name


@pytest.mark.parametrize(
    ("name", "choice", "shape"),
    [
        ("resnet18.a1_in1k", {"grid": 2}, (4, 512)),
        ("resnet18.a1_in1k", {"grid": 14}, (196, 256)),
        ("test_vit.r160_in1k", {"image_size": 64}, (17, 64)),
        ("swin_tiny_patch4_window7_224.ms_in1k", {}, (49, 768)),
    ],
)
def test_each_output_layout_is_converted_to_grid(monkeypatch, name, choice, shape):
    monkeypatch.setattr(
        TimmBackbone,
        "_create_model",
        lambda self, **options: timm.create_model(self.name, **options),
    )
    model = build_encoder(name, **choice)
    size = model.recipe.image_size
    assert (
        model.encode(np.zeros((1, size, size, 3), np.uint8)).shape[1:]
        == shape
        == model.recipe.shape
    )


def test_default_encoder_accepts_custom_image_size():
    assert build_encoder(DEFAULT_ENCODER, image_size=96).recipe.shape == (9, 2048)


def test_weights_hash_mismatch_is_rejected():
    recipe = build_encoder().recipe.model_copy(update={"weights_hash": "other"})
    with pytest.raises(CapcliError, match="differ"):
        GridNetwork.from_recipe(recipe, {})


def test_unknown_encoder_error_suggests_similar_names():
    with pytest.raises(CapcliError, match=r"resnet18\.a1_in1k"):
        build_encoder("resnet18.nothing")


class SkipConnection(nn.Sequential):
    def forward(self, pixels):
        hidden = self[0](pixels)
        return hidden + self[1](hidden)


@pytest.mark.parametrize(
    ("network_class", "expected_norm_count"), [(nn.Sequential, 0), (SkipConnection, 1)]
)
def test_batch_norm_folding_preserves_output(network_class, expected_norm_count):
    network, probe = (
        network_class(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval(),
        torch.randn(1, 3, 4, 4),
    )
    network[1].running_var.fill_(4)
    folded = fold_batch_norms(network, probe)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in folded) == expected_norm_count
    torch.testing.assert_close(folded(probe), network(probe))


def test_features_are_stored_separately_per_local_weights_file(cli, tmp_path):
    def count_encoded(class_count, seed):
        torch.manual_seed(seed)
        weights = timm.create_model("test_resnet", num_classes=class_count).state_dict()
        save_file(weights, "custom.safetensors")
        return cli("preprocess", "custom", "captions.csv", *options, "--json").json()["encoded"]

    render_scenes(tmp_path, 4)
    options = "--encoder", "test_resnet", "--encoder-weights", "custom.safetensors"
    assert [count_encoded(7, 0), count_encoded(7, 0), count_encoded(7, 1), count_encoded(0, 2)] == [
        4,
        0,
        4,
        4,
    ]
    mismatch_result = cli(
        "preprocess", "custom", "captions.csv", *options[2:], "--name", "other", status=1
    )
    assert "custom.safetensors" in mismatch_result.err


def test_local_weights_file_replaces_hub_download_when_offline(monkeypatch):
    def raise_connection_error(*_, **__):
        raise OSError("no connection")

    recipe, file = (
        build_encoder().recipe,
        Path(hf_hub_download(f"timm/{ENCODER}", "model.safetensors")),
    )
    local = EncoderChoice(encoder=ENCODER, encoder_weights=file)
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", raise_connection_error)
    with pytest.raises(CapcliError, match=f"huggingface.co/timm/{ENCODER}.*--encoder-weights"):
        GridNetwork.from_recipe(recipe, {})
    assert GridNetwork.from_recipe(recipe, {}, local).recipe == recipe


def test_hub_name_and_timm_name_load_same_weights():
    assert (
        build_encoder(f"hf-hub:timm/{ENCODER}").recipe.weights_hash
        == build_encoder().recipe.weights_hash
    )


@pytest.mark.parametrize("architecture", ["Siglip", "ViT"])
def test_features_match_transformers(tmp_path, architecture):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"image_size": 32, "patch_size": 8, "intermediate_size": 16}
    if architecture == "Siglip":
        model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**sizes))
    else:  # a classifier checkpoint has no pooler, which would be randomly initialized
        model = transformers.ViTModel(transformers.ViTConfig(**sizes), add_pooling_layer=False)
    processor = getattr(transformers, f"{architecture}ImageProcessor")(
        size={"height": 32, "width": 32}
    )
    for part in (model.eval(), processor):
        part.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    output = model(**processor(list(pixels), return_tensors="pt"))
    tokens = output.last_hidden_state
    pooled = output.pooler_output if architecture == "Siglip" else tokens[:, 0]
    expected = torch.cat([tokens[:, -16:], pooled[:, None]], 1).detach()
    actual = build_encoder(f"hf:{tmp_path}")
    np.testing.assert_allclose(actual.encode(pixels), expected, atol=3e-3, rtol=3e-3)
    assert actual.recipe == build_encoder(f"hf:{tmp_path}").recipe
    larger = build_encoder(f"hf:{tmp_path}", image_size=48, grid=3)
    assert larger.encode(np.zeros((1, 48, 48, 3), np.uint8)).shape == (1, 10, 16)


def save_transformers_model(directory, architecture, processor, **settings):
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, f"{architecture}Model")(
        getattr(transformers, f"{architecture}Config")(**settings)
    )
    for part in (model.eval(), processor):
        part.save_pretrained(directory)
    return model


@pytest.mark.parametrize("architecture", ["EfficientNet", "MobileViT"])
def test_preprocessing_matches_nonstandard_image_processor(tmp_path, architecture):
    import transformers

    square_size = {"height": 64, "width": 64}
    if architecture == "MobileViT":  # converts RGB to BGR and does not normalize
        processor = transformers.MobileViTImageProcessor(
            size={"shortest_edge": 64}, crop_size=square_size
        )
        model = save_transformers_model(
            tmp_path, architecture, processor, image_size=64, initializer_range=0.1
        )
    else:  # divides by the standard deviation twice
        processor = transformers.EfficientNetImageProcessor(size=square_size, include_top=True)
        sizes = {"width_coefficient": 0.25, "depth_coefficient": 0.2, "hidden_dim": 320}
        model = save_transformers_model(tmp_path, architecture, processor, **sizes)
    pixels, backbone_inputs = (
        np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8),
        [],
    )
    network = GridNetwork(EncoderChoice(encoder=f"hf:{tmp_path}"))
    network.backbone.register_forward_pre_hook(lambda _, inputs: backbone_inputs.append(inputs[0]))
    actual = network(torch.from_numpy(pixels))
    inputs = processor(list(pixels), return_tensors="pt")
    torch.testing.assert_close(backbone_inputs[0], inputs["pixel_values"], atol=1e-4, rtol=1e-4)
    expected = model(**inputs).last_hidden_state.flatten(2).mT
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "cause"), [("ViTMAE", "nondeterministic"), ("Siglip2Vision", "size")]
)
def test_transformer_without_deterministic_fixed_size_grid_is_rejected(
    tmp_path, architecture, cause
):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    processor = (
        transformers.ViTImageProcessor
        if architecture == "ViTMAE"
        else transformers.Siglip2ImageProcessor
    )
    save_transformers_model(tmp_path, architecture, processor(), **sizes)
    with pytest.raises(CapcliError, match=f"cannot be used as an encoder.*{cause}"):
        build_encoder(f"hf:{tmp_path}")


@pytest.mark.parametrize("name", ["pit_ti_224", "crossvit_tiny_240", "coat_tiny"])
def test_timm_model_without_grid_is_rejected(monkeypatch, name):
    monkeypatch.setattr(
        TimmBackbone, "_create_model", lambda self, **_: timm.create_model(self.name)
    )
    with pytest.raises(CapcliError, match="cannot be used as an encoder"):
        build_encoder(name)


@pytest.mark.parametrize("name", [ENCODER, f"hf-hub:timm/{ENCODER}"])
def test_hub_revision_is_recorded_and_requested_on_reload(monkeypatch, name):
    commit = Path(hf_hub_download(f"timm/{ENCODER}", "model.safetensors")).parent.name
    recipe, requested_revisions = build_encoder(name).recipe, []
    assert recipe.revision == commit
    assert recipe.name == recipe.model_copy(update={"revision": None}).name

    def download(*arguments, **options):
        requested_revisions.append(options.get("revision"))
        return hf_hub_download(*arguments, **options)

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    GridNetwork.from_recipe(recipe, {})
    assert set(requested_revisions) == {commit}


def test_local_weights_override_hub_name(tmp_path):
    save_file(timm.create_model("resnet18").state_dict(), file := tmp_path / "custom.safetensors")
    hashes = {
        build_encoder(name, encoder_weights=file).recipe.weights_hash
        for name in (ENCODER, f"hf-hub:timm/{ENCODER}")
    }
    assert len(hashes) == 1 and build_encoder().recipe.weights_hash not in hashes


@pytest.mark.parametrize("weights_type", ["file", "directory"])
def test_model_file_omits_local_weights_path(cli, tmp_path, weights_type):
    render_scenes(tmp_path, 4)
    (directory := tmp_path / "private/custom").mkdir(parents=True)
    timm.models.save_for_hf(timm.create_model("test_resnet"), directory, safe_serialization=True)
    weights = directory if weights_type == "directory" else directory / "model.safetensors"
    choice = (
        [f"local-dir:{directory}"]
        if weights_type == "directory"
        else ["test_resnet", "--encoder-weights", weights]
    )
    cli("preprocess", "custom", "captions.csv", "--encoder", *choice)
    model = cli("train", "--width", 8, "--epochs", 1, "--json").json()["model"]
    assert b"private" not in Path(model).read_bytes()
    Image.linear_gradient("L").save("new.png")
    expected_output, other_workspace_command = (
        cli("caption", "new.png").out,
        ("caption", "new.png", "-m", model, "--workspace", "w"),
    )
    assert "--encoder-weights" in cli(*other_workspace_command, status=1).err
    assert cli(*other_workspace_command, "--encoder-weights", weights).out == expected_output
    assert cli("preprocess", "custom", "captions.csv", "--json").json()["encoded"] == 0
