"""Stands for the package of NVIDIA's wheel whose import loads libnvinfer into the process."""
