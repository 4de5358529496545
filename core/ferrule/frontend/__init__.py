"""Text in and text out: what lies between a front door and the engine."""
