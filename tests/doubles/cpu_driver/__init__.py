"""Runs the CPU kernels on every instruction set, through a program that needs no torch."""

from .build import on_every_target

__all__ = ["on_every_target"]
