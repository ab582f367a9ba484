"""`cbjax check`: whether cbjax is right and fast on this device, or compiles for an absent one."""
