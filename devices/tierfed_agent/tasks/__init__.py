"""Carrying out a task: training, batch-norm calibration, evaluation and compression.

`worker` runs a task by its `procedure`. `kinds/` has a file for each kind of task, and `plain` has the steps that
they share. Nothing here knows the methods: `tierfed_agent.task_table` plugs them in.
"""
