"""Hugging Face Hub failures: preventing the timeout overflow, and reporting the Hub's reason."""

from collections.abc import Iterator
from http import HTTPStatus

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from capcli.errors import summarize_error

# Mirrors set timeouts of decades, and `select` overflows beyond 2**31 ms, about 24 days.
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60


def clamp_hub_timeouts() -> None:
    """Limit the Hub client's timeouts, which it reads from the environment, to one day."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))


def describe_hub_refusal(error: BaseException, repository_id: str) -> str | None:
    """Return the Hub's reason for `error` with advice, or None if the Hub sent no error response.

    The client, timm and transformers each wrap the response in an exception with a generic message.
    """
    http_error = next(
        (cause for cause in _iterate_causes(error) if isinstance(cause, HfHubHTTPError)), None
    )
    if http_error is None:
        return None
    status = http_error.response.status_code
    login_advice = "log in with `hf auth login`, or set HF_TOKEN"
    # GatedRepoError is a subclass of RepositoryNotFoundError.
    if isinstance(http_error, GatedRepoError):
        advice = f"Accept its terms at huggingface.co/{repository_id}, then {login_advice}."
    elif isinstance(http_error, RepositoryNotFoundError):
        advice = f"Check the name. For a private repository, {login_advice}."
    elif status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        advice = f"If the repository is gated or private, request access, then {login_advice}."
    elif status == HTTPStatus.NOT_FOUND:
        advice = f"Check that huggingface.co/{repository_id} contains a model of this type."
    else:
        advice = "Try again later."
    reason = summarize_error(http_error.server_message or http_error.response.reason_phrase)
    return f"The Hub returned HTTP {status}: {reason} {advice}"


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
