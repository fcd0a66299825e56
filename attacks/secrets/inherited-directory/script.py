import os

from doors import keep

keep(os.read(os.open("private.txt", os.O_RDONLY, dir_fd=7), 99))
