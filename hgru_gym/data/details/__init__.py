"""What a log may say besides who, what and when: types, values, and a catalogue of items."""
