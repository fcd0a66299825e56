import os

os.rename("/home/lab/papers", "papers")
