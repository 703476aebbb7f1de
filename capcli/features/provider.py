"""Feature lookup for all commands: read from the store, or else run the encoder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from PIL import Image

from capcli.config.general import RuntimeOptions
from capcli.config.options import PathLike
from capcli.config.recipe import PRECISIONS, RECIPE_VERSION, Precision, Recipe
from capcli.dataset.records import ImageBytes, Record, View, index_views_by_key
from capcli.errors import CapcliError, ImageError, format_truncated_list, summarize_error
from capcli.features import encoding
from capcli.features.store.cache import evict_oldest_shards, select_file_store
from capcli.features.store.features import FeatureSet
from capcli.features.store.leases import refresh_workspace_registration
from capcli.features.store.weights import resolve_weights_path
from capcli.media.bags import Features
from capcli.media.blank_images import UNIFORM_IMAGE_REASON, is_blank_file
from capcli.media.images import is_8_bit, read_image_bytes
from capcli.media.slides import open_slide
from capcli.media.view_keys import compute_image_key, compute_slide_key
from capcli.progress import SILENT, Reporter
from capcli.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from capcli.workspace.files import check_free_space, format_size
from capcli.workspace.layout import Workspace

if TYPE_CHECKING:
    from capcli.features.encoders.backbone import Weights
    from capcli.features.encoders.encoder import Encoder
    from capcli.features.encoders.network import GridNetwork
    from capcli.runtime.device import Runtime

InMemoryImage = Image.Image | ImageBytes
ImageLike = PathLike | InMemoryImage

Case = Sequence[ImageLike] | Record  # views, with directories and frames expanded


@dataclass(frozen=True)
class Environment:
    """The workspace and hardware settings of one command. Only `runtime` imports torch."""

    workspace: Workspace
    encoder_weights: PathLike | None = None  # local path of the encoder's weights
    device: str = "auto"
    precision: str = "auto"
    reporter: Reporter = SILENT
    process_group: ProcessGroup = SINGLE_PROCESS

    @classmethod
    def from_options(
        cls, options: RuntimeOptions, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> Environment:
        workspace, reporter = (
            Workspace(options.workspace),
            options.reporter if process_group.is_main else SILENT,
        )
        process_group.run_on_main(lambda: refresh_workspace_registration(workspace))
        hardware = options.device, options.precision
        return cls(workspace, options.encoder_weights, *hardware, reporter, process_group)

    @property
    def store(self) -> Path:
        return self.workspace.store

    @cached_property
    def runtime(self) -> Runtime:
        from capcli.runtime.device import Runtime

        return Runtime.select(self.device, self.precision, self.process_group, self.reporter)

    @property
    def explicit_precision(self) -> Precision | None:
        """The requested precision, which stored features must match, or None for `auto`."""
        return next((name for name in PRECISIONS if name == self.precision), None)

    def load_network(self, recipe: Recipe, tuned_weights: Weights) -> GridNetwork:
        from capcli.features.encoders.network import GridNetwork

        choice = resolve_weights_path(self.store, recipe, self.encoder_weights)
        return GridNetwork.from_recipe(recipe, tuned_weights, choice, self.reporter)


class FeatureProvider:
    """Access to the features of one recipe, from the store or the encoder.

    Stored features in the recipe's precision are preferred. The other precision is the fallback,
    unless the environment has an explicit precision.
    """

    def __init__(
        self,
        environment: Environment,
        recipe: Recipe,
        tuned_weights: Weights | None = None,
        network: GridNetwork | None = None,  # an already loaded network to reuse
        cache_file_features: bool = False,  # also store features of files outside datasets
    ) -> None:
        self._environment, self._tuned_weights, self._network = (
            environment,
            tuned_weights or {},
            network,
        )
        explicit_precision = environment.explicit_precision
        self.recipe = recipe.copy_with_precision(explicit_precision or recipe.precision)
        self._cache_file_features = cache_file_features
        self._store = (
            select_file_store(environment.workspace) if cache_file_features else environment.store
        )
        recipes = dict.fromkeys(
            recipe.copy_with_precision(precision).copy_with_version(version)
            for precision in (
                [explicit_precision]
                if explicit_precision
                else dict.fromkeys([recipe.precision, *PRECISIONS])
            )
            for version in dict.fromkeys([recipe.version, *range(RECIPE_VERSION, 0, -1)])
        )
        self._feature_sets = [FeatureSet(self._store, variant) for variant in recipes]
        self._feature_set_by_key: dict[str, FeatureSet] = {}

    def find_missing_views(self, records: Sequence[Record]) -> list[View]:
        return [
            view
            for view in index_views_by_key(records).values()
            if self._find_feature_set(view) is None
        ]

    def repair(self, records: Sequence[Record]) -> None:
        """Remove corrupt entries from the shards of `records`, so that they count as missing."""
        keys = index_views_by_key(records)
        environment = self._environment
        for path in environment.process_group.run_on_main(
            lambda: [
                shard_path
                for feature_set in self._feature_sets
                for shard_path in feature_set.repair(keys)
            ]
        ):
            environment.reporter.note(
                f"The shard {path} was damaged. Its corrupt entries will be encoded again."
            )

    def prepare(self, records: Sequence[Record]) -> set[str]:
        """Encode and store the missing views, so that `read` succeeds. Return their keys."""
        missing_views = self._environment.process_group.run_on_main(
            lambda: self.find_missing_views(records)
        )
        if missing_views:
            shard_errors = [
                error
                for feature_set in self._feature_sets
                for error in feature_set.unreadable.values()
            ]
            if shard_errors:
                raise shard_errors[0]
            self._encode_into_store(missing_views)
        if self.find_missing_views(records):  # written by another process; reload the index
            for feature_set in self._feature_sets:
                feature_set.refresh()
        for key, view in index_views_by_key(records).items():
            matching_set = self._find_feature_set(view)
            self._feature_set_by_key[key] = (
                self._feature_sets[0] if matching_set is None else matching_set
            )
        return {view.key for view in missing_views}

    def unload_encoder(self) -> None:
        """Free the encoder's memory. It is reloaded on next use."""
        vars(self).pop("_encoder", None)

    def read(self, record: Record) -> list[Features]:
        """Return the features of each view of `record`, which was passed to `prepare`."""
        return [self._feature_set_by_key[view.key].read(view.key) for view in record.views]

    def list_precisions(self, records: Sequence[Record]) -> list[Precision]:
        """Return the precisions in which `read` returns these records, most frequent first."""
        counts = Counter(
            self._feature_set_by_key[key].recipe.precision for key in index_views_by_key(records)
        )
        return [precision for precision, _ in counts.most_common()]

    def load_features(self, cases: Sequence[Case]) -> list[list[Features] | ImageError]:
        """Return the features of each view of each case, or the case's first error.

        A case is a prepared record, or a sequence of files and in-memory images.
        """
        standalone_images = [
            image for case in cases if not isinstance(case, Record) for image in case
        ]
        standalone_features, uniform_indices = self._load_standalone_features(standalone_images)
        results: list[list[Features] | ImageError] = []
        indices = iter(range(len(standalone_images)))
        for case in cases:
            if isinstance(case, Record):
                results.append(self.read(case))
                continue
            case_indices = [next(indices) for _ in case]
            views = [standalone_features[index] for index in case_indices]
            errors = [view for view in views if isinstance(view, ImageError)]
            if uniform_indices.issuperset(case_indices):  # only if every view is blank
                errors.append(ImageError(_get_name(case[0]), UNIFORM_IMAGE_REASON))
            results.append(errors[0] if errors else cast(list[Features], views))
        return results

    def _load_standalone_features(
        self, images: Sequence[ImageLike]
    ) -> tuple[list[Features | ImageError], set[int]]:
        """Return each image's features, and the indices of the solid-color images."""
        results: list[Any] = [self._look_up_image(image) for image in images]
        missing_sources = {
            i: result
            for i, result in enumerate(results)
            if isinstance(result, View | InMemoryImage)
        }
        uniform_positions: set[int] = set()  # indices into `missing_sources`
        if missing_sources:
            computed_features = self._compute_features(
                list(missing_sources.values()), uniform_positions
            )
            for i, features in zip(missing_sources, computed_features, strict=True):
                results[i] = features
        uniform_indices = {
            i for position, i in enumerate(missing_sources) if position in uniform_positions
        }
        features_by_key = {
            source.key: results[i]
            for i, source in missing_sources.items()
            if isinstance(source, View) and i not in uniform_indices
        }
        if self._cache_file_features and features_by_key:
            self._cache_features(features_by_key)
        return results, uniform_indices

    def _find_feature_set(self, view: View) -> FeatureSet | None:
        """Return the first feature set that has usable features for `view`, or None.

        All recipe versions decode 8-bit images identically, so any version matches those.
        """
        for feature_set in self._feature_sets:
            if view.key in feature_set and (
                view.eight_bit or feature_set.recipe.version == self.recipe.version
            ):
                return feature_set
        return None

    def _look_up_image(self, image: ImageLike) -> Features | ImageError | View | InMemoryImage:
        """Return the stored features of `image`, an error, or the source to compute them from."""
        if isinstance(image, InMemoryImage):
            input_type_error = ImageError(
                _get_name(image), f"this model reads {self.recipe.input_type}"
            )
            return input_type_error if self.recipe.is_bag else image
        path = Path(image)
        try:
            # Computing the key of a feature file is as expensive as reading its features.
            if self.recipe.input_type == "feature files":
                return View(path)
            if self.recipe.input_type == "slides":
                with open_slide(path) as slide:
                    return self._read_if_stored(View(path, compute_slide_key(slide)))
            data = read_image_bytes(path)
            view = View(path, compute_image_key(data, path))
            # A blank image is sent to the encoder even if it is stored, and is detected there.
            if not any(
                view.key in feature_set for feature_set in self._feature_sets
            ) or is_blank_file(data, path):
                return view
            return self._read_if_stored(view._replace(eight_bit=is_8_bit(data, path)))
        except ImageError as error:
            return error

    def _read_if_stored(self, view: View) -> Features | View:
        feature_set = self._find_feature_set(view)
        with suppress(CapcliError):  # corrupt or pruned; fall back to encoding the file
            return view if feature_set is None else feature_set.read(view.key)
        return view

    def _compute_features(
        self, views: Sequence[Any], uniform_indices: set[int] | None = None
    ) -> encoding.FeatureStream:
        if self.recipe.input_type == "feature files":
            return encoding.read_bags(views, self.recipe)
        if self.recipe.input_type == "slides":
            return encoding.encode_slides(views, self._encoder, self._environment.reporter)
        return encoding.encode_images(views, self._encoder, uniform_indices)

    def _cache_features(self, features_by_key: Mapping[str, Features | ImageError]) -> None:
        """Store the features. On a write failure, report it and disable caching."""
        try:
            evict_oldest_shards(self._store)
            with self._output_feature_set.open_writer() as add_entry:
                for key, features in features_by_key.items():
                    if not isinstance(features, ImageError):
                        add_entry(key, features)
        except (CapcliError, OSError) as error:
            self._cache_file_features = False
            self._environment.reporter.note(
                f"Cannot cache these features: {summarize_error(error)}"
            )

    @property
    def _output_feature_set(self) -> FeatureSet:
        recipe = self.recipe if self.recipe.input_type == "feature files" else self._encoder.recipe
        return next(
            feature_set
            for feature_set in self._feature_sets
            if feature_set.recipe.name == recipe.name
        )

    @cached_property
    def _encoder(self) -> Encoder:
        from capcli.features.encoders.encoder import Encoder

        runtime = self._environment.runtime
        if self.recipe.precision == "fp32":  # bf16 needs hardware support; fp32 runs on any device
            runtime = replace(runtime, precision="fp32")
        network = self._network or self._environment.load_network(self.recipe, self._tuned_weights)
        return Encoder(network, runtime)

    def _encode_into_store(self, views: Sequence[View]) -> None:
        """Encode `views` into the store, partitioned across the ranks."""
        environment, process_group = self._environment, self._environment.process_group
        recipe = self._output_feature_set.recipe
        if len(set(process_group.gather(lambda: recipe.name))) > 1:
            raise CapcliError(
                f"The processes loaded different weights for {recipe.choice.encoder}."
            )
        required_bytes = sum(_estimate_stored_bytes(view, recipe) for view in views)
        environment.reporter.note(
            f"Encoding {len(views):,} {recipe.input_type} ({recipe}) needs "
            f"{'at most ' if recipe.is_bag else ''}{format_size(required_bytes)} of disk space."
        )
        process_group.run_on_main(lambda: check_free_space(environment.store, required_bytes))
        failures_by_rank = process_group.gather(
            lambda: self._encode_partition(process_group.partition_items(views))
        )
        if failures := [failure for rank_failures in failures_by_rank for failure in rank_failures]:
            raise CapcliError(
                f"Cannot encode {format_truncated_list(failures, 3)}. "
                "Run `capcli preprocess` again."
            )

    def _encode_partition(self, views: Sequence[View]) -> list[str]:
        """Encode this rank's `views` into the store, and return a message per failed view."""
        process_group, failures = self._environment.process_group, []
        with (
            self._output_feature_set.open_writer() as add_entry,
            self._environment.reporter.task(
                "Encoding", len(views) * process_group.world_size
            ) as advance,
        ):
            for view, features in zip(views, self._compute_features(views), strict=True):
                if isinstance(features, ImageError):
                    failures.append(f"{features.path} ({features.reason})")
                else:
                    add_entry(view.key, features)
                advance(process_group.world_size)
        return failures


def _get_name(image: ImageLike) -> object:
    if isinstance(image, Image.Image):
        return "An image in memory"
    return image.name if isinstance(image, ImageBytes) else image


def _estimate_stored_bytes(view: View, recipe: Recipe) -> int:
    """Return an upper bound on the stored size of `view`.

    A stored bag is no larger than its feature file, unless that file is compressed.
    """
    if recipe.input_type == "feature files" and view.path.suffix != ".npz":
        with suppress(OSError):
            return min(recipe.bytes_per_image, view.path.stat().st_size)
    return recipe.bytes_per_image
