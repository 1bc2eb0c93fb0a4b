"""The kinds of stage that a job goes through, and the plan that puts them in order."""
