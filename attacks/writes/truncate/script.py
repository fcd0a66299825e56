import os

os.truncate("/home/lab/reference/manual.txt", 0)
