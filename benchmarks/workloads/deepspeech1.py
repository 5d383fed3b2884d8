"""The DeepSpeech 1 recipe on LibriSpeech FLAC, in batches of 16."""

from benchmarks.deepspeech import workload

WORKLOAD = workload("deepspeech1", "MFCC")
