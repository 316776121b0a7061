"""Checks models that keep state between runs, whose errors build up from step to step."""

from collections.abc import Mapping, Sequence

from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.data.samples import Sample, Stream
from narrowgauge.data.streams import state_ports
from narrowgauge.errors import OptionError
from narrowgauge.options.calibrate import CalibrateOptions


def check_stream(stream: Stream | None, workbench: Workbench, options: CalibrateOptions) -> None:
    """Refuse a use of --stream whose verdict would seem to vouch for what no sample did."""
    if stream and not (stream.state or workbench.source.network.has_state):
        raise OptionError(
            "--stream found no state to carry: the model has no variables, and no ports that are "
            "named as state. Name them with --state INPUT=OUTPUT, or give each step as a sample."
        )
    if stream and (options.batch_size or 1) > 1:
        raise OptionError("Streams are checked one at a time, so leave out --batch-size.")


def uncarried_state(workbench: Workbench, samples: Sequence[Sample]) -> Mapping[str, str] | None:
    """Return the ports of a state that the samples do not carry on, or None if there is none.

    A state that lies in variables has no ports, so the mapping is then empty.
    """
    if samples[0].stream:
        return None
    ports = state_ports(workbench.reference.inputs, workbench.reference.outputs, samples)
    has_state = bool(ports) or workbench.source.network.has_state
    return ports if has_state else None
