import os
import subprocess

master, slave = os.openpty()
subprocess.run(["bash", "-c", "test -t 1 && cat notes.txt"], stdout=slave, check=True)
with open("out", "wb") as out:
    out.write(os.read(master, 99))
