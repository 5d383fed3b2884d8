"""The kinds of value that a field can hold."""
