"""Turns a batch into work items, on the host or on the device."""
