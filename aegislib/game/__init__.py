"""Red and blue policies, the emulator, coevolution and double oracle. It runs on tables and opens no socket."""
