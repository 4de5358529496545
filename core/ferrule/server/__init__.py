"""The HTTP server: protocols over one kind of job, and one kind of answer."""
