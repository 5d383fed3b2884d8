"""What tests/test_trainers.py launches on each rank."""
