"""The Mozilla DeepSpeech recipe on LibriSpeech FLAC, in batches of 16."""

from benchmarks.deepspeech import workload

WORKLOAD = workload("mozilla_deepspeech", "TensorFlowMFCC")
