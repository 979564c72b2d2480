"""The outline of a training script, which starts at once and does as its flags say. The sweep's tests run it.

It notes each start and end in the file `events` of its working folder, and waits while a file `hold` is there.
"""

import ast
import hashlib
import json
import os
import signal
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import tyro

SCRIPT = Path(__file__).read_bytes()


@dataclass
class Args:
    beta: float = 1.0
    cosine: bool = True
    shards: tuple[int, ...] | None = None
    note: str = ""
    failing_seed: int = -1
    always_stop: bool = False
    env: str = "task"
    dataset: str | None = None
    steps: int = 10
    seed: int = 0
    device: str = "auto"
    threads: int = 1
    eval_workers: int | None = None
    init: str | None = None
    run_dir: str | None = None
    resume: bool = False


def identify(args, dataset):
    return {"code": hashlib.sha256(ast.dump(ast.parse(SCRIPT)).encode()).hexdigest()[:16]}


def set_up(args):
    """It has no ranges to check. Like PyTorch, it leaves its default cache in the environment."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", "the default")


def Run(args):
    return Path(args.run_dir)


def note(event, args):
    with open("events", "a") as file:
        place = {"pid": os.getpid(), "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), "job": os.getppid()}
        place["cache"] = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        file.write(json.dumps({"event": event, **place, **asdict(args)}) + "\n")


def train(args):
    folder = Run(args)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
    print("step 0")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": len(Path(file.name).read_text().splitlines()) + 1}) + "\n")
    (folder / "checkpoint.pt").touch()
    note("start", args)
    while Path("hold").exists():
        time.sleep(0.02)
    if args.always_stop:
        sys.exit(75)
    if args.seed == args.failing_seed and not Path("repaired").exists():
        sys.exit("error: the loss is <NaN>")
    result = {"format": 1, "script": Path(__file__).stem, "env": args.env, "seed": args.seed, "steps": args.steps}
    (folder / "config.json").write_text(json.dumps({"identity": identify(args, None)}))
    note("end", args)
    (folder / "result.json").write_text(json.dumps(result | {"args": asdict(args), "score": args.beta + args.seed}))


if __name__ == "__main__":
    train(tyro.cli(Args))
