"""From a formula to a program: steps on one row, grouped into sweeps. Nothing here knows a device."""
