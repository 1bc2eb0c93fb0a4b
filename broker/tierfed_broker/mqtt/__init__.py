"""The gateway's side of MQTT: choosing an MQTT broker, the embedded one, and limits on what devices may send."""
