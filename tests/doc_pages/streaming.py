"""Shards of a web crawl, with a missing caption, a short one, and an image that is none."""

from tests.tars import picture, write_tar


def prepare(folder):
    members = {f"{n}.jpg": picture("JPEG", 64, 48) for n in range(20)}
    members |= {f"{n}.txt": b"an orange wall" for n in range(1, 20)}
    members |= {"2.txt": b"-", "3.jpg": b"<html>Not found</html>"}
    write_tar(folder / "crawl/00000.tar", sorted(members.items()))
