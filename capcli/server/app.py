"""The FastAPI application and its routes."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from PIL import Image
from starlette.requests import ClientDisconnect

from capcli.api.ask import create_question_query
from capcli.config.decoding import DecodingConfig
from capcli.dataset.records import ImageBytes
from capcli.errors import CapcliError, ImageError, UsageError
from capcli.inference.predictions import Prediction, Query
from capcli.inference.predictor import Predictor
from capcli.report.overlay import build_overlay
from capcli.server.guard import GuardMiddleware
from capcli.server.models import ServedModels
from capcli.server.pages import render_docs_page, render_main_page
from capcli.server.requests import (
    AskRequestOptions,
    CaptionRequestOptions,
    describe_request,
    read_request,
)
from capcli.server.worker import InferenceWorker

_OVERLAY_IMAGE_SIZE = 640


def create_app(served: ServedModels, token: str | None = None) -> FastAPI:
    """Create the application, and warm up each model with one prediction."""
    captioner, answerer, worker = served.captioner, served.answerer, InferenceWorker()
    renderer = ThreadPoolExecutor(1)  # each overlay decodes a full-size image, so one at a time
    for model, question in ((captioner, ""), (answerer, "what is it")):
        if model:
            query = Query(Image.linear_gradient("L"), question)
            worker.submit(model.predictor, query, DecodingConfig(max_length=2), False).result()

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        worker.stop()
        renderer.shutdown()

    async def predict(
        predictor: Predictor, queries: Sequence[Query], decoding: DecodingConfig, attention: bool
    ) -> list[Prediction]:
        predictor.check_options(decoding, attention)
        futures = [worker.submit(predictor, query, decoding, attention) for query in queries]
        predictions = await asyncio.gather(*map(asyncio.wrap_future, futures))
        for prediction in predictions:
            if prediction.error:
                raise prediction.error
        return predictions

    async def build_result(
        views: list[ImageBytes], prediction: Prediction, fields: dict[str, Any]
    ) -> dict[str, Any]:
        result = {"image": views[0].name} | fields
        if attention := prediction.best.attention:
            result["attention"] = await asyncio.wrap_future(
                renderer.submit(
                    build_overlay, views, prediction.best.text, attention, _OVERLAY_IMAGE_SIZE
                )
            )
        return result

    # FastAPI's documentation pages would load scripts from the network.
    app = FastAPI(
        title="capcli",
        version=version("capcli"),
        docs_url=None,
        redoc_url=None,
        lifespan=manage_lifespan,
    )
    app.add_middleware(GuardMiddleware, token=token)
    app.add_exception_handler(CapcliError, _handle_client_error)
    app.add_exception_handler(ClientDisconnect, _handle_client_error)

    @app.post("/caption", openapi_extra=describe_request(CaptionRequestOptions))
    async def caption(request: Request) -> Response:
        """Returns image, caption, log_prob and unfamiliar. A count above 1 adds alternatives.

        Several files return a list, in upload order.
        """
        if captioner is None:
            raise HTTPException(404, "This server's model answers questions. Use /ask.")
        cases, options = await read_request(request, CaptionRequestOptions)
        if served.prompt is not None and options.prompt is None:
            options = options.model_copy(update={"prompt": served.prompt})
        predictions = await predict(
            captioner.predictor,
            list(map(Query, cases)),
            DecodingConfig.from_options(options),
            options.attention,
        )
        results = []
        for views, prediction in zip(cases, predictions, strict=True):
            best, *alternatives = prediction.to_json()
            fields = best | ({"alternatives": alternatives} if alternatives else {})
            results.append(await build_result(views, prediction, fields))
        return _create_json_response(results if len(results) > 1 else results[0])

    @app.post("/ask", openapi_extra=describe_request(AskRequestOptions))
    async def ask(request: Request) -> Response:
        """Returns image, question, answer, log_prob, unfamiliar, and any choices' probabilities.

        Several files return a list, in upload order.
        """
        if answerer is None:
            raise HTTPException(404, "This server's model generates captions. Use /caption.")
        cases, options = await read_request(request, AskRequestOptions)
        query, decoding = create_question_query(cases[0], options)
        queries = [query._replace(image=views) for views in cases]
        predictions = await predict(answerer.predictor, queries, decoding, options.attention)
        results = []
        for views, prediction in zip(cases, predictions, strict=True):
            answer = answerer.create_answer(query, prediction).to_json()
            results.append(
                await build_result(views, prediction, {"question": options.question} | answer)
            )
        return _create_json_response(results if len(results) > 1 else results[0])

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Returns the status, and whether each route has a model."""
        return {"status": "ok", "caption": bool(captioner), "ask": bool(answerer)}

    @app.get("/", include_in_schema=False)
    async def get_main_page() -> Response:
        return render_main_page(served, needs_token=bool(token))

    @app.get("/docs", include_in_schema=False)
    async def get_docs_page() -> Response:
        return render_docs_page(app.openapi())

    return app


async def _handle_client_error(_: Request, error: Exception) -> Response:
    """Convert a client error to a 4xx response. Re-raise others, which may reveal server paths."""
    if isinstance(error, UsageError | ImageError | ClientDisconnect):
        return _create_json_response(
            {"detail": str(error)[:500]}, 422 if isinstance(error, ImageError) else 400
        )
    raise error


def _create_json_response(body: object, status: int = 200) -> Response:
    return Response(
        json.dumps(body), status, {"X-Content-Type-Options": "nosniff"}, "application/json"
    )
