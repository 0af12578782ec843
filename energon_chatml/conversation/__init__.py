"""The one conversation type, and the dialects that are parsed into it."""

from .model import Box, Conversation, Media, ToolCall, Turn
from .rows import has_dialect, parse_row, parse_stored

__all__ = ["Box", "Conversation", "Media", "ToolCall", "Turn", "has_dialect", "parse_row", "parse_stored"]
