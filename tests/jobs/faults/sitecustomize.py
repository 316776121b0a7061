"""With this folder on PYTHONPATH, ONNX Runtime misbehaves in every new process, as FAULT says.

FAULT is `what:when:which`. `which` is a JSON file that lists the SHA-256 of the models at fault,
or `integer` for every quantized one, or `any`. `when` is `load`, or the number of the run.
With `clock`, it is the milliseconds that their runs seem to take, where any other takes one.
"""

import ctypes
import hashlib
import json
import os
import signal
import time
from pathlib import Path


def strike(what):
    if what == "crash":
        ctypes.string_at(0)
    if what == "hang":
        time.sleep(600)
    if what == "interrupt":
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)


def install(what, when, which):
    from narrowgauge.measure import timing
    from narrowgauge.runtimes.onnxruntime.adapter import OnnxSession

    start, run, clock = OnnxSession.__init__, OnnxSession.run, [0.0]
    if what == "clock":
        timing.perf_counter = lambda: clock[0]
        timing.disturbances_since = lambda before: ()

    def is_at_fault(model):
        content = model.read_bytes()
        if which in ("any", "integer"):
            return which == "any" or b"QuantizeLinear" in content
        return hashlib.sha256(content).hexdigest() in json.loads(Path(which).read_text())

    def starting(self, native, model, options):
        start(self, native, model, options)
        self.at_fault, self.runs = is_at_fault(model), 0
        if self.at_fault and when == "load":
            strike(what)

    def running(self, inputs):
        self.runs += 1
        clock[0] += (float(when) if what == "clock" and self.at_fault else 1) / 1000
        if self.at_fault and when == str(self.runs):
            strike(what)
        outputs = run(self, inputs)
        drift = 0.02 if self.at_fault and what == "differ" else 0
        return {name: each + drift for name, each in outputs.items()}

    OnnxSession.__init__, OnnxSession.run = starting, running


if fault := os.environ.get("FAULT"):
    install(*fault.split(":", 2))
