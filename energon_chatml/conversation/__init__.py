"""The one conversation type, and the dialects that are parsed into it."""

from .dialects import has_dialect, parse_row, parse_stored
from .model import Box, Conversation, Media, ToolCall, Turn

__all__ = ["Box", "Conversation", "Media", "ToolCall", "Turn", "has_dialect", "parse_row", "parse_stored"]
