#!/usr/bin/env python3
"""Train seeded random jobs with troupe and with the oracle, and compare them as check.py does.

Needs what oracle.py needs. A failing job's folder is kept, to become a case.
"""

import argparse
import random
import shutil
import sys
import tempfile
from pathlib import Path

import check
import make_inputs
import torch
import yaml
from oracle import Reference


def random_optimizer(rng: random.Random) -> dict:
    name = rng.choice(["sgd", "adam", "adamw"])
    spec: dict = {"name": name, "lr": rng.choice([0.03, 0.1] if name == "sgd" else [0.001, 0.01])}
    if name == "sgd" and rng.random() < 0.7:
        spec |= {"momentum": rng.choice([0.5, 0.9]), "nesterov": rng.random() < 0.5}
    if name != "sgd":  # at the default eps, Adam turns the rounding of a tiny gradient into a whole step
        spec |= {"betas": rng.choice([[0.9, 0.999], [0.5, 0.9]]), "eps": rng.choice([1e-5, 1e-3])}
    if rng.random() < 0.6:
        spec |= {
            "weight_decay": rng.choice([0, 0.01, 0.2]),
            "no_decay": rng.choice([[], ["*.bias", "layers.0.*"]]),
        }
    return spec


def random_job(seed: int) -> dict:
    rng = random.Random(seed)
    samples, held_out, batch = rng.randint(20, 400), rng.randint(1, 70), rng.randint(3, 150)
    sizes = [rng.randint(2, rng.choice([8, 40, 330])) for _ in range(rng.randint(2, 5))]
    trainer: dict = {"max_steps": rng.randint(4, 12), "batch_size": batch}
    optional = {"micro_batch_size": rng.randint(1, batch), "clip_grad_norm": 0.5, "clip_grad_value": 0.02}
    trainer |= {key: value for key, value in optional.items() if rng.random() < 0.4}
    loss = rng.choice(["mse", "cross_entropy"])
    return {
        "name": f"random-{seed}",
        "model": {"plugin": "mlp", "sizes": sizes, "loss": loss, "weights": "init.safetensors"},
        "data": {
            "train": {"x": f"train-x-{samples}.npy", "y": f"train-y-{samples}.npy"},
            "val": {"x": f"val-x-{held_out}.npy", "y": f"val-y-{held_out}.npy"},
            "shuffle": False,
        },
        "optimizer": random_optimizer(rng),
        "schedule": {"name": rng.choice(["constant", "cosine", "linear"]), "warmup_steps": rng.randint(0, 3)},
        "trainer": trainer,
    }


def compare(troupe: str, seed: int, case: Path) -> str:
    path, job, rng = case / "job.yaml", random_job(seed), random.Random(-seed)
    path.write_text(yaml.safe_dump(job))
    make_inputs.write_inputs(path)
    reference = Reference(path, torch.float64)
    reference.fit(reference.batches(job["data"]["train"], job["trainer"]["batch_size"]))
    reference.write(case / "expected")

    settings = [
        f"workers={rng.randint(1, 9)}",
        f"trainer.zero_stage={rng.randint(0, 2)}",
        f"backend={rng.choice(['shm', 'gloo'])}",
        f"resources.cpus={rng.randint(1, 3)}",
    ]
    try:
        return f"ok    {seed} {' '.join(settings)}: error {check.run_case(troupe, case, settings):.1e}"
    except check.Mismatch as problem:
        return f"FAIL  {seed} {' '.join(settings)}: {problem}; see {case}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("troupe")
    parser.add_argument("--count", type=int, default=50)
    args = parser.parse_args()

    failed = 0
    for seed in range(args.count):
        case = Path(tempfile.mkdtemp(prefix="troupe-case-"))
        result = compare(args.troupe, seed, case)
        print(result, flush=True)
        if result.startswith("ok"):
            shutil.rmtree(case)
        else:
            failed += 1
    print(f"{args.count - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
