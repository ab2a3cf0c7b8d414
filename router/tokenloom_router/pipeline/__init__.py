"""The one path that every request takes, whichever frontend it came by."""
