"""Mozilla DeepSpeech's augmentations, as transforms and from `name[key=value,...]` strings."""

from shardpipe.speech.augment.base import Augmentation
from shardpipe.speech.augment.overlay import Overlay
from shardpipe.speech.augment.sound import Codec, Resample, Reverb, Volume
from shardpipe.speech.augment.specs import parse
from shardpipe.speech.augment.stretch import Pitch, Tempo, Warp
from shardpipe.speech.augment.values import Add, Dropout, FrequencyMask, Multiply, TimeMask

__all__ = [
    "Add",
    "Augmentation",
    "Codec",
    "Dropout",
    "FrequencyMask",
    "Multiply",
    "Overlay",
    "Pitch",
    "Resample",
    "Reverb",
    "Tempo",
    "TimeMask",
    "Volume",
    "Warp",
    "parse",
]
