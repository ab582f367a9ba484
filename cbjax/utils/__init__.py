"""What every layer may use: devices, memory, units, options, progress and locks."""
