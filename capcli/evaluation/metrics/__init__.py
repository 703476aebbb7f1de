"""The coco-caption metrics, as sufficient statistics that are additive over images."""

from capcli.evaluation.metrics.base import Metric
from capcli.evaluation.metrics.bleu import Bleu, BleuWithoutBrevityPenalty
from capcli.evaluation.metrics.cider import CiderD
from capcli.evaluation.metrics.meteor import Meteor
from capcli.evaluation.metrics.rouge import RougeL

METRICS: dict[str, type[Metric]] = {
    "bleu": Bleu,
    "bleu-nobp": BleuWithoutBrevityPenalty,
    "meteor": Meteor,
    "rouge": RougeL,
    "cider": CiderD,
}
