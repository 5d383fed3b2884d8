"""What tests/stream/test_trainers.py launches on each rank."""
