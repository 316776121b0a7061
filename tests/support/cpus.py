"""CPUs that a test can pretend to have, so that it plans the same on every machine."""

from narrowgauge.execution.machine import Machine
from narrowgauge.platforms.cpu import Cpu

HASWELL = Cpu("Haswell", "x86_64", frozenset({"avx2"}))
ICE_LAKE = Cpu("Ice Lake", "x86_64", frozenset({"avx2", "avx512", "avx512_vnni", "vnni"}))
NEOVERSE = Cpu("Neoverse N1", "aarch64", frozenset({"neon", "dotprod"}))


def pretend_to_have(monkeypatch, cpu):
    """Only the planning is fooled: the runtimes go on using the real CPU."""
    monkeypatch.setattr(Machine, "cpu", cpu)
