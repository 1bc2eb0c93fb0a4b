"""The coordinator joined to its state folder, to MQTT and to a parent gateway."""
