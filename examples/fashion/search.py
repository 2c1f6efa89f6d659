"""Searches for the first demo's learning rate and layers. Run it again with the same --out, and it continues.

python search.py --trials 12
"""

import argparse
from pathlib import Path

from troupe import tune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=12)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--out", default="runs/fashion-search")
args = parser.parse_args()

space = {
    "optimizer.lr": tune.loguniform(1e-5, 1e-1),
    "model.sizes": tune.choice([[784, 64, 10], [784, 256, 128, 10]]),
    "workers": 1,
    "trainer.max_epochs": args.epochs,
}
job = Path(__file__).with_name("job.yaml")
study = tune.run(job, space, metric="val_accuracy", mode="max", trials=args.trials, parallel=2, out=args.out)

best = study.best_trial
print(f"trial {best.number} has the accuracy {best.value:.4f}, with {best.params}")
print(f"its weights are in {best.user_attrs['out']}")
