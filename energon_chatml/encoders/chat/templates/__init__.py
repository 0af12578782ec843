"""Rendering conversations with a chat template, and finding what the assistant wrote."""
