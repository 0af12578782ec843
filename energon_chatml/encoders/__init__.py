"""Energon task encoders: samples are measured from their headers, grouped, and only then decoded."""
