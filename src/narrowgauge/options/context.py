"""What a command sets up before its work: the machine, its progress, its outputs and its report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from narrowgauge.delivery import Delivery
from narrowgauge.execution.machine import Machine
from narrowgauge.invocation import command_of
from narrowgauge.options.groups import (
    LoadingOptions,
    ReportOptions,
    RunningOptions,
    SampleReportOptions,
    WritingOptions,
)
from narrowgauge.options.machine import open_machine
from narrowgauge.progress import Progress
from narrowgauge.report.writing import Report

_OUTPUTS = ("output", "output_dir", "export_finalists", "report", "csv", "run_dir")


@dataclass(frozen=True)
class Context:
    """The surroundings of one command."""

    machine: Machine
    progress: Progress
    delivery: Delivery
    report: Report | None


@contextmanager
def open_context(command: str, options: RunningOptions) -> Iterator[Context]:
    """Reserve any report, and connect to any device for as long as the command runs."""
    delivery, given = delivery_for(options), options.given()
    report = report_for(command, options, delivery) if isinstance(options, ReportOptions) else None
    address = options.on if isinstance(options, LoadingOptions) else None
    with open_machine(address, has_cluster="scheduler" in given) as machine:
        yield Context(machine, Progress(options.progress), delivery, report)


def delivery_for(options: WritingOptions) -> Delivery:
    """Return a Delivery that takes every option but the outputs for a possible input."""
    given = options.given()
    inputs = (value for name, value in given.items() if name not in _OUTPUTS)
    model = next(
        (given[name] for name in ("model", "float_model", "config") if name in given), None
    )
    return Delivery(inputs, options.force, model[0] if isinstance(model, list | tuple) else model)


def report_for(command: str, options: ReportOptions, delivery: Delivery) -> Report | None:
    """Reserve the report that the options ask for, if they ask for one."""
    if options.report is None:
        return None
    shows_samples = isinstance(options, SampleReportOptions) and options.shows_samples
    call = command_of(command, options.given())
    return Report.reserved(options.report, delivery, shows_samples, call)
