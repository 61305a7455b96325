"""Checks hits against KV that the engine computes again. It knows no engine, and does no I/O."""
