"""Every reach into Energon's insides, for releases 7 and 8. tests/_energon checks each assumption."""
