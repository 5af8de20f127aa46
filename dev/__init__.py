"""Benchmarks, the kernel lab and data tools. Run each as `python -m dev.NAME`."""
