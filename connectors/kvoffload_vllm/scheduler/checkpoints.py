"""Which of a prompt's sliding-window blocks are saved. A hit needs only the window before its end."""

from collections.abc import Iterable

NEAR_END_TOKENS = 256  # a prompt that differs only within this many, as another question does, hits in full
WINDOWS_APART = 4
LEAST_TOKENS_APART = 1024


def checkpoint_runs(
    window: int, block_tokens: int, prompt_tokens: int, branches: Iterable[int]
) -> list[tuple[int, int | None]]:
    """Ranges of blocks, in order and apart. The last is the prompt's end, and goes on with what is generated.

    The others are the first window, one every few windows, and those before `branches`, where prompts have parted.
    Each has one block more than a hit needs, since an audit resumes a block earlier.
    """
    end = max(0, (prompt_tokens - 1 - NEAR_END_TOKENS) // block_tokens - window - 1)
    stride = max(WINDOWS_APART * window, LEAST_TOKENS_APART // block_tokens)
    runs: list[tuple[int, int]] = []
    for stop in sorted({window, *range(stride, end + window, stride), *filter(None, branches)}):
        start = max(0, stop - window - 1)
        if runs and start <= runs[-1][1]:
            start = runs.pop()[0]
        runs.append((start, stop))
    while runs and runs[-1][1] >= end:
        end = min(end, runs.pop()[0])
    return [*runs, (end, None)]
