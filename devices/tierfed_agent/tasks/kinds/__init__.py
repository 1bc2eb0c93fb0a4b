"""The kinds of task, one to a file. Each defines `KIND`, and has a line in `tierfed_agent.task_table`."""
