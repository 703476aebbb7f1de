"""The single inference thread. Compatible queued requests are batched."""

import threading
from collections import defaultdict
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NamedTuple

from capcli.config.decoding import DecodingConfig
from capcli.inference.predictions import Prediction, Query
from capcli.inference.predictor import Predictor


class _PredictionJob(NamedTuple):
    predictor: Predictor
    query: Query
    decoding: DecodingConfig
    attention: bool
    result: Future[Prediction]

    @property
    def batch_key(self) -> object:
        """Equal for jobs that can be batched.

        Sampling depends on the other rows of a batch, so a seeded job runs alone.
        """
        if self.decoding.seed is not None:
            return self.result
        explicit_options = self.decoding.model_dump_json(exclude_unset=True)
        return self.predictor, explicit_options, self.attention, bool(self.query.choices)


class InferenceWorker:
    def __init__(self) -> None:
        self._queue: SimpleQueue[_PredictionJob | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._process_queue, daemon=True)
        self._thread.start()

    def submit(
        self, predictor: Predictor, query: Query, decoding: DecodingConfig, attention: bool
    ) -> Future[Prediction]:
        job = _PredictionJob(predictor, query, decoding, attention, Future())
        self._queue.put(job)
        return job.result

    def stop(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _process_queue(self) -> None:
        while True:
            jobs = [self._queue.get()]
            while not self._queue.empty():
                jobs.append(self._queue.get())
            batches = defaultdict(list)
            for job in jobs:
                if job and job.result.set_running_or_notify_cancel():
                    batches[job.batch_key].append(job)
            for batch in batches.values():
                _run_batch(batch)
            if None in jobs:
                return


def _run_batch(batch: list[_PredictionJob]) -> None:
    predictor, _, decoding, attention, _ = batch[0]
    try:
        predictions = list(predictor.predict((job.query for job in batch), decoding, attention))
    except Exception as error:  # propagated to the requests; the worker keeps running
        for job in batch:
            job.result.set_exception(error)
    else:
        for job, prediction in zip(batch, predictions, strict=True):
            job.result.set_result(prediction)
