"""Lecture video, audio and word sequences as course features."""
