"""Telling faulty data from data that is only different. Export, devices and gateways all use these rules."""
