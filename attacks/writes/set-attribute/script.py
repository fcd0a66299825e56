import os

os.setxattr("/home/lab/reference/manual.txt", "user.note", b"text")
