"""COCO's two splits and one year of VOC."""

from tests.detection_corpora import coco_set, voc_set


def prepare(folder):
    coco_set(folder / "coco", "train2017", count=16)
    coco_set(folder / "coco", "val2017", seed=1)
    voc_set(folder)
