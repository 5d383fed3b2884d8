"""The DeepSpeech 2 recipe on LibriSpeech FLAC, in batches of 16."""

from benchmarks.deepspeech import workload

WORKLOAD = workload("deepspeech2", "LogSpectrogram")
