"""Shorter timings, for the fork server that the tests share. No test asserts a speed."""

from harl.measure.settings import TIMING

vars(TIMING).update(sample_s=1e-4, pair_rounds=2)
