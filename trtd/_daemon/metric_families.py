"""Prometheus metrics that carry a deployment's name as a label."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from trtd._causes import Cause

Samples = Mapping[tuple[str, ...], float]  # by the values of the labels
_USUAL_CAUSES = (
    Cause.GPU_HARDWARE_FAULT,
    Cause.HOST_LOST,
    Cause.INFERENCE_HANG,
    Cause.MODEL_LOAD_FAILED,
    Cause.PYTHON_STUB_DEAD,
    Cause.RANK_EXITED,
    Cause.RANK_KILLED,
)


@dataclass(frozen=True)
class Families:
    """Makes the metrics of one deployment. Their names get the prefix `trtd_`."""

    deployment: str

    def gauge(self, name: str, meaning: str, samples: Samples, *labels: str) -> Metric:
        family = GaugeMetricFamily(f"trtd_{name}", meaning, labels=["deployment", *labels])
        return self._filled(family, samples)

    def counter(self, name: str, meaning: str, samples: Samples, *labels: str) -> Metric:
        family = CounterMetricFamily(f"trtd_{name}", meaning, labels=["deployment", *labels])
        return self._filled(family, samples)

    def _filled(self, family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
        for values, number in samples.items():
            family.add_metric([self.deployment, *values], number)
        return family


def no_restarts() -> collections.Counter[str]:
    """Return 0 for each usual cause. Prometheus sees no increase in a series that starts at 1."""
    return collections.Counter(dict.fromkeys(_USUAL_CAUSES, 0))
