"""What `tierfed data` shows of a job. It needs no model, and only its plot needs an extra."""
