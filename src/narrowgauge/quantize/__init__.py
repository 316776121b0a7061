"""Turns statistics into Plans, for every format: ranges, scales, equalization and GPTQ."""
