"""The emulator. It executes the task list on bytes in device memory, and models how long that takes."""
