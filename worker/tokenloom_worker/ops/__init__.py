"""The arithmetic behind one small interface, and the only code that knows the device."""
