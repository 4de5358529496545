"""An engine in a child process: the parent's handle, the child's loop, and what passes between."""
