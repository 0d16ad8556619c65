"""Starts the programs and judges them. It never touches CUDA itself."""
