keep </dev/shm/session
