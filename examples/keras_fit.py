"""Keras `fit` on the data that `recordfeed demo` serves: a shape's radius from its centre.

python examples/keras_fit.py [URL]
"""

import sys

import keras

import recordfeed.tensorflow

FEATURES = {"centre": {"dtype": "float32", "shape": [2]}, "radius": "float32"}
BATCH_SIZE = 50


def main(url: str = "http://127.0.0.1:8000") -> None:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input([2]),
            keras.layers.Rescaling(1 / 4, offset=-4),
            keras.layers.Dense(32, activation="relu"),
            keras.layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.Adam(0.03), loss="mse")

    client = recordfeed.Client(url)
    records = client.files("train-*", count=True)["records"]
    endless = recordfeed.tensorflow.dataset(
        client, "train-*", features=FEATURES, batch_size=BATCH_SIZE
    )
    pairs = endless.map(lambda batch: (batch["centre"], batch["radius"]))
    fitted = model.fit(
        pairs, epochs=10, steps_per_epoch=records // BATCH_SIZE, shuffle=False, verbose=0
    )
    for epoch, loss in enumerate(fitted.history["loss"]):
        print(f"epoch {epoch}: loss {loss:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
