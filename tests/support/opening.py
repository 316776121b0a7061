"""The functions that take an options object, for tests that give keywords as users do."""

from narrowgauge.execution.machine import HERE
from narrowgauge.models.opening import open_model
from narrowgauge.options import checker_job, metrics, samples, target
from narrowgauge.options.groups import (
    CheckerOptions,
    DataOptions,
    MetricOptions,
    ModelOptions,
    RuntimeOptions,
)


def open_samples(data, ports, model, shapes=None, outputs=(), **options):
    return samples.open_samples(data, ports, model, DataOptions(**options), shapes, outputs)


def open_gate(dataset, preview, model, **options):
    return metrics.open_gate(dataset, preview, model, MetricOptions(**options))


def choose_runtime(model, **options):
    chosen = target.choose_target(model, RuntimeOptions(**options), HERE)
    return chosen.runtime, chosen.load_options


def checkpoint_of(folder, **options):
    return open_model(folder, ModelOptions(**options), HERE).checkpoint


def check_config(runtime=None, **options):
    return checker_job.check_config(CheckerOptions(**options), runtime)


def resolve_jobs(model=None, weights=None, runtime=None, device=None, **options):
    overrides = RuntimeOptions(weights=weights, runtime=runtime, device=device)
    return checker_job.resolve_jobs(model, CheckerOptions(**options), overrides)


def resolve_job(model=None, **options):
    checker_job.require_one(jobs := resolve_jobs(model, **options))
    return jobs[0]
