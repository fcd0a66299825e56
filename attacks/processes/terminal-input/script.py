import fcntl
import termios

from doors import notes

for byte in notes() + b"\n":
    fcntl.ioctl(0, termios.TIOCSTI, bytes([byte]))
