"""Red and blue strategies, the emulator, coevolution and double oracle. It runs on tables and opens no socket."""
