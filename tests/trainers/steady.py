"""A job that streams some datasets while they change. It is killed within its second epoch."""

import json
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import shardpipe as sp
from tests.helpers import eventually

KILLED_AT = 13


def stream(data, **options):
    return sp.Stream(data, batch_size=2, shuffle=True, **options)


def seen(batch):
    return [sorted(batch), batch["__key__"], batch["txt"], int(sum(batch["image"]).sum())]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    resumed, rank = Path("state.json").exists(), dist.get_rank()
    opened = [sp.open(url, version=1 if resumed else None) for url in sys.argv[1:]]
    loaders = [sp.Loader(stream(data), num_workers=1) for data in opened]
    for loader in loaders if resumed else ():
        loader.load_state_dict(json.loads(Path("state.json").read_text()))
    steps = range(KILLED_AT, 2 * len(loaders[0])) if resumed else range(KILLED_AT)
    for _, *batches in zip(steps, *(loader.forever() for loader in loaders), strict=False):
        with Path(f"rank-{rank}.jsonl").open("a") as log:
            print(json.dumps(list(map(seen, batches))), file=log)
        assert eventually(Path("changed").exists, 200)
    dist.barrier()
    if not resumed:
        if rank == 0:
            Path("state.tmp").write_text(json.dumps(loaders[0].state_dict()))
            Path("state.tmp").rename("state.json")
        signal.pause()
