"""Scores a table with a pool of actors, which share one copy of the model's weights.

python batch_inference.py --actors 2
"""

import argparse

import numpy as np
import troupe
from numpy.typing import NDArray
from troupe.util import ActorPool

FEATURES, HIDDEN, CLASSES, BATCH = 256, 1024, 10, 500

Array = NDArray[np.float32]


class Classifier:
    def __init__(self, weights: list[Array]) -> None:
        self.first, self.second = weights  # in an actor, views of the node's shared memory

    def predict(self, batch: Array) -> NDArray[np.intp]:
        return np.asarray(np.argmax(np.maximum(batch @ self.first, 0) @ self.second, axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--rows", type=int, default=100_000)
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(shape, np.float32) for shape in ((FEATURES, HIDDEN), (HIDDEN, CLASSES))]
    table = rng.standard_normal((args.rows, FEATURES), np.float32)
    batches = [table[start : start + BATCH] for start in range(0, args.rows, BATCH)]

    # An actor that dies starts again, and its batch is sent again.
    troupe.init(num_cpus=args.actors)
    actor_class = troupe.remote(Classifier).options(num_cpus=1, max_restarts=3, max_task_retries=3)
    shared = troupe.put(weights)
    pool = ActorPool([actor_class.remote(shared) for _ in range(args.actors)])
    classes = np.concatenate(list(pool.map(lambda actor, batch: actor.predict.remote(batch), batches)))

    alone = np.concatenate([Classifier(weights).predict(batch) for batch in batches])
    print(f"{len(classes)} rows, by class: {np.bincount(classes, minlength=CLASSES).tolist()}")
    print(f"the same as in one process: {np.array_equal(classes, alone)}")


if __name__ == "__main__":
    main()
