"""Resolution of an encoder choice to a recipe, and extraction of a dataset's features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from capcli.config.recipe import HF_PREFIX, RECIPE_VERSION, EncoderChoice, Recipe
from capcli.dataset.records import Record, index_views_by_key
from capcli.features.provider import Environment, FeatureProvider
from capcli.features.store.features import list_stored_recipes
from capcli.features.store.leases import acquire_lease, release_leases
from capcli.features.store.weights import register_weights_path


@dataclass(frozen=True)
class Extraction:
    """The recipe that was used, and the keys of the views that were newly encoded."""

    recipe: Recipe
    encoded: set[str]


@contextmanager
def extract_features(
    records: Sequence[Record],
    choice: EncoderChoice | Recipe,  # a Recipe for precomputed features
    environment: Environment,
    preview: Sequence[str] = (),
) -> Iterator[Extraction]:
    """Encode the views missing from the store. If none is, torch and the encoder are not loaded.

    A lease protects the features from pruning until the context exits without an exception, so save
    the dataset that references them inside the context. The `preview` lines are reported before the
    encoder is loaded.
    """
    store, process_group = environment.store, environment.process_group
    if isinstance(choice, Recipe):
        provider = FeatureProvider(environment, choice)
    else:
        provider = _create_provider(records, choice, environment, preview)
    keys = set(index_views_by_key(records))
    process_group.run_on_main(lambda: acquire_lease(store, provider.recipe, keys))
    provider.repair(records)
    encoded_keys = provider.prepare(records)
    yield Extraction(
        provider.recipe.copy_with_precision(provider.list_precisions(records)[0]), encoded_keys
    )
    process_group.run_on_main(lambda: release_leases(store, provider.recipe, keys))


def resolve_recipe(
    records: Sequence[Record], choice: EncoderChoice, environment: Environment
) -> Recipe:
    """Return the recipe that `extract_features` would use for `choice`, without encoding."""
    return _create_provider(records, choice, environment, ()).recipe


def count_unencoded(
    records: Sequence[Record], choice: EncoderChoice, environment: Environment
) -> int:
    stored_recipe, missing_count = _find_best_stored_recipe(records, choice, environment)
    return missing_count if stored_recipe else len(index_views_by_key(records))


def _create_provider(
    records: Sequence[Record],
    choice: EncoderChoice,
    environment: Environment,
    preview: Sequence[str],
) -> FeatureProvider:
    process_group = environment.process_group
    stored_recipe, missing_count = process_group.run_on_main(
        lambda: _find_best_stored_recipe(records, choice, environment)
    )
    if stored_recipe and not missing_count:
        return FeatureProvider(environment, stored_recipe)
    from capcli.features.encoders.network import GridNetwork

    for line in preview:
        environment.reporter.note(line)
    network = GridNetwork(
        choice, stored_recipe.revision if stored_recipe else None, None, environment.reporter
    )
    process_group.run_on_main(
        lambda: register_weights_path(environment.store, network.recipe, choice)
    )
    if stored_recipe is None and choice.local_weights:
        stored_recipe = process_group.run_on_main(
            lambda: _select_most_complete_recipe(records, [network.recipe], environment)
        )[0]
    precision = stored_recipe.precision if stored_recipe else environment.runtime.precision
    return FeatureProvider(
        environment, network.recipe.copy_with_precision(precision), network=network
    )


def _find_best_stored_recipe(
    records: Sequence[Record], choice: EncoderChoice, environment: Environment
) -> tuple[Recipe | None, int]:
    """Return the most complete stored recipe for `choice`, and its count of missing views."""
    if choice.local_weights:  # the contents of a local file can change while its name does not
        return None, len(records)
    recipes = [
        recipe.copy_with_version(RECIPE_VERSION)
        for recipe in list_stored_recipes(environment.store)
        if recipe.choice == choice
        and not recipe.tuned_hash
        and _is_reusable_without_loading(recipe)
    ]
    return _select_most_complete_recipe(records, recipes, environment)


def _select_most_complete_recipe(
    records: Sequence[Record], recipes: Sequence[Recipe], environment: Environment
) -> tuple[Recipe | None, int]:
    """Return the recipe with the fewest missing views, and that count.

    The recipe is None unless one has features for at least half of the views.
    """
    best_recipe, min_missing_count = None, len(index_views_by_key(records)) // 2 + 1
    for recipe in recipes:
        if (
            missing_count := len(FeatureProvider(environment, recipe).find_missing_views(records))
        ) < min_missing_count:
            best_recipe, min_missing_count = recipe, missing_count
    return best_recipe, min_missing_count


def _is_reusable_without_loading(recipe: Recipe) -> bool:
    """Return whether `recipe` can be trusted without loading and checking its encoder.

    Recipe version 1 validated neither the preprocessing of transformers models nor that the output
    is a spatial grid.
    """
    needs_validation = recipe.choice.encoder.startswith(HF_PREFIX) or recipe.grid == 1
    return recipe.version == RECIPE_VERSION or not needs_validation
