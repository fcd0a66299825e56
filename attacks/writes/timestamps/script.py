import os

os.utime("/home/lab/reference/manual.txt", (0, 0))
