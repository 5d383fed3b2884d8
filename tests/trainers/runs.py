"""Run a training script with interruptions, and record what its model saw and learnt."""

import contextlib
import gc
import re
from pathlib import Path

import torch
import torch.distributed as dist

import shardpipe as sp

PAGE = Path(__file__).parents[2] / "docs" / "distributed.md"
SAMPLES, STEPS, EPOCHS = 301, 5, 3  # the page's batches of 32, on two ranks
#: How many steps each start takes before it is interrupted. One more start then finishes.
PLANS = {
    "unbroken": [],
    "mid-epoch": [2],
    "last batch": [STEPS, STEPS],
    "repeatedly": [4, 1, 2, 3, 2],
}


class Interrupted(Exception):
    pass


class Model(torch.nn.Module):
    """Its weights depend on every batch and on their order."""

    def __init__(self, seen, steps):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3))
        self.seen, self.steps = seen, steps

    def forward(self, input_ids):
        if self.steps == 0:
            raise Interrupted
        self.steps -= 1
        self.seen.append(input_ids[:, 0].tolist())
        return (self.weight - (input_ids[:, :1] * torch.arange(1, 4)).sin()).square().mean()


def snippet(heading, **names):
    """Run the first Python block under a heading of the page, and return its names."""
    code = re.search(rf"# {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    names |= {
        "__name__": "example",
        "sp": sp,
        "epochs": EPOCHS,
        "steps": EPOCHS * STEPS,
        "save_every": 1,
    }
    exec(compile(code, heading, "exec"), names)
    return names


def record(name, script, plans=PLANS, model_class=Model):
    """Call `script(model=, data=)` by each plan, with only files kept from start to start."""
    source, results = Path("data").resolve(), {}
    for plan, lives in plans.items():
        folder, seen = Path(name, plan), []
        folder.mkdir(parents=True, exist_ok=True)
        for steps in [*lives, float("inf")]:
            model = model_class(seen, steps)
            with contextlib.chdir(folder), contextlib.suppress(Interrupted):
                script(model=model, data=sp.open(source).select_fields(["input_ids"]))
                assert steps == float("inf"), f"{name}, {plan}: ended before its interruption"
            gc.collect(1)
            dist.barrier()
        results[plan] = {"batches": seen, "weights": model.weight.tolist()}
    return {name: results}
