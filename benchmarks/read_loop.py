"""Time a user's loop over `glasswork.load(DATASET, size=256)`, and print the result as JSON.

    python -m benchmarks.read_loop DATASET [--order index|random|batches] [--look camera]

`benchmarks.speed` runs it in a new process each time, because a process that has already freed large arrays or read the
sources is faster than a user's. Nothing is read before the timed loop, so it includes the first read of each source.
"""

from __future__ import annotations

import argparse
import json
import time

import numpy as np

import glasswork

MAX_SAMPLE_COUNT = 500
BATCH_SIZE = 32


def main() -> None:
    """Print the CPU seconds until `load` returns, and then the CPU milliseconds for each sample."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--order", choices=("index", "random", "batches"), default="index")
    parser.add_argument("--look")
    options = parser.parse_args()
    data = glasswork.load(options.dataset, size=256, look=options.look)
    start_time = time.process_time()
    if options.order == "batches":
        batches = list(data.batches(BATCH_SIZE))[: MAX_SAMPLE_COUNT // BATCH_SIZE]
    else:
        indices = np.random.default_rng(0).permutation(len(data)) if options.order == "random" else range(len(data))
        batches = [[index] for index in indices[:MAX_SAMPLE_COUNT]]
    # A batch's samples are in memory together, as in a DataLoader.
    sample_count = sum(len([data[index] for index in batch]) for batch in batches)
    sample_ms = 1000 * (time.process_time() - start_time) / sample_count
    print(json.dumps({"start_seconds": start_time, "sample_ms": sample_ms}))


if __name__ == "__main__":
    main()
