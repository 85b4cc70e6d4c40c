"""The non-neural methods to beat. Import each from its own module."""
