"""Runs the real torch_npu wheel with no NPU and no CANN. docs/platforms/ascend.md describes it."""
