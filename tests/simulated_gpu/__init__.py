"""A simulated GPU for tests and benchmarks. The production copy path runs on it unchanged.

`driver.c` stands in for CUDA's driver, `device.py` for `torch.cuda`, and `engine.py` puts a real vLLM on both.
"""
