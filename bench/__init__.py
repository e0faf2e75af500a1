"""Benchmarks, each beside its baseline. Run one from the repo's root: python -m bench.NAME --help"""
