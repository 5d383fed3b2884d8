"""One rank that trains a small GPT-2 on packed rows: `torchrun -m tests.trainers.language URL STOP`."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import shardpipe as sp
from tests.language_models import small_model

ROW = 64


def rows_of(url):
    return [sp.open(f"{url}/{name}").pack(ROW, whole=name == "code") for name in ("web", "code")]


def main(url, stop):
    dist.init_process_group("gloo")
    web, code = rows_of(url)
    model = small_model()
    collate = sp.text.ModelInputs(model, keep=["num_tokens", "__filler__"])
    mixture = sp.mix([(web, len(web)), (code, len(code))])
    loader = sp.Loader(
        sp.Stream(mixture, batch_size=2, shuffle=True, collate_fn=collate), num_workers=1
    )
    if Path("checkpoint").exists():
        saved = torch.load("checkpoint")
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    network = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step, batch in enumerate(loader, 1):
        counts = batch.pop("num_tokens") * ~batch.pop("__filler__")
        (loss := network(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen = [ids[:count].tolist() for ids, count in zip(batch["input_ids"], counts, strict=True)]
        with open(f"seen-{dist.get_world_size()}-{dist.get_rank()}", "a") as log:
            print(json.dumps({"rows": seen, "loss": loss.item()}), file=log)
        dist.barrier()
        if step == stop:
            if dist.get_rank() == 0:
                torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "saving")
                os.rename("saving", "checkpoint")
            time.sleep(300)  # until it is killed
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
