"""From a user's request to flashed devices that have joined their gateway."""
