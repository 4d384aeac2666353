"""No framework: linear regression in numpy, on the data that `recordfeed demo` serves.

    python examples/numpy_loop.py [URL]

A large shape has to lie near the picture's middle, so its centre says something of its radius.
"""

import sys

import numpy as np

import recordfeed

FEATURES = {"centre": {"dtype": "float32", "shape": [2]}, "radius": "float32"}


def main(url: str = "http://127.0.0.1:8000") -> None:
    weights = np.zeros(3)
    client = recordfeed.Client(url)
    with client.stream("train-*", features=FEATURES, batch_size=50, num_epochs=1) as stream:
        for epoch in range(10):
            squared_error = records = 0
            for batch in stream:  # each pass is the next epoch, in a new order
                inputs = np.column_stack([abs(batch["centre"] - 16) / 4, np.ones(batch.size)])
                errors = inputs @ weights - batch["radius"]
                weights -= 0.1 * errors @ inputs / batch.size
                squared_error, records = squared_error + errors @ errors, records + batch.size
            print(f"epoch {epoch}: {records} records, loss {squared_error / records:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
