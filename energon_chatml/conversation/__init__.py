"""The one conversation type, and the dialects that are parsed into it."""

from .dialects import has_dialect, parse_row, parse_stored
from .model import Conversation, Media, ToolCall, Turn

__all__ = ["Conversation", "Media", "ToolCall", "Turn", "has_dialect", "parse_row", "parse_stored"]
