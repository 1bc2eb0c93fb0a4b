"""The embedded MQTT broker, whose memory and packet sizes are bounded."""
