"""The programs. Each is a generator of (label, value) pairs, compared byte for byte."""
