"""Carries blocks from one place to another without their prompts: the work behind migrations, export and import.

A `BlockTable` lists what both ends hold, `CopyJob` copies the hottest blocks that fit, and `prove` compares
blocks that both ends hold. No state outlives a run: the next one sees what has arrived, and goes on from there.
"""
