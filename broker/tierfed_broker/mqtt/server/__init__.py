"""The embedded MQTT 3.1.1 broker, in which everything has a bound. It stores no sessions and no retained messages."""
