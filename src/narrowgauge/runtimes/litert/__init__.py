"""The adapter for LiteRT."""

from narrowgauge.runtimes.litert.adapter import LiteRt

RUNTIME = LiteRt()
