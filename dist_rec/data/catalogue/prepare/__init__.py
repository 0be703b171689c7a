"""From a catalogue's files to its typed table."""
