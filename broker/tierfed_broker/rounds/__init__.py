"""One open round: its tasks, checking the uploads that come back, and summing them."""
