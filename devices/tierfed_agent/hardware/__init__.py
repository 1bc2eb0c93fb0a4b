"""Readings of the battery, memory and temperature of the machine under the agent."""
