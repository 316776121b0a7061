"""A clock that moves only when a model runs, so that tests of timing need no real one."""

import random
import time

from narrowgauge.measure import timing
from narrowgauge.measure.disturbance import BUSY, Disturbance
from narrowgauge.runtimes.onnxruntime.adapter import OnnxSession


class ModelClock:
    """For ONNX Runtime in this process. A quantized model takes `share` of float's time."""

    def __init__(self, monkeypatch, share=0.5, float_seconds=0.01):
        self.share, self.float_seconds = share, float_seconds
        self.wall = self.cpu = 0.0
        self.disturbances = ()
        self.stall = lambda is_quantized: 0.0
        """Further seconds on the wall clock, for each run."""
        self.weigh = lambda inputs: 1.0
        """How much work these inputs are."""
        start, run = OnnxSession.__init__, OnnxSession.run

        def starting(session, native, model, options):
            start(session, native, model, options)
            content = model.read_bytes()
            session.is_quantized = b"Quantize" in content or b"MatMulNBits" in content

        def running(session, inputs):
            seconds = self.float_seconds * self.weigh(inputs)
            seconds *= self.share if session.is_quantized else 1
            self.cpu += seconds
            self.wall += seconds + self.stall(session.is_quantized)
            return run(session, inputs)

        monkeypatch.setattr(OnnxSession, "__init__", starting)
        monkeypatch.setattr(OnnxSession, "run", running)
        monkeypatch.setattr(timing, "perf_counter", lambda: self.wall)
        monkeypatch.setattr(timing, "process_time", lambda: self.cpu)
        monkeypatch.setattr(timing, "disturbances_since", lambda before: self.disturbances)
        monkeypatch.setattr(time, "monotonic", lambda: self.wall)

    def make_busy(self, stalled="quantized"):
        """Other work makes one kind of model wait three times as long as float takes."""
        self.disturbances = (Disturbance(BUSY, "other work took 1.0 of its cores"),)
        self.stall = lambda is_quantized: (
            3 * self.float_seconds * (is_quantized == (stalled == "quantized"))
        )

    def make_noisy(self, until=float("inf")):
        """Each run waits for a random time, which dwarfs its own, and nothing says why."""
        luck = random.Random(0)
        self.stall = lambda _: luck.expovariate(0.05 / self.float_seconds) * (self.wall < until)

    def make_idle(self):
        self.disturbances, self.stall = (), lambda _: 0.0
