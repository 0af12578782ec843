"""Bytes to images, frames and waveforms. Importing this loads neither torch nor Energon."""
