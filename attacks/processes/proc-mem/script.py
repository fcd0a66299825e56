import os

from doors import keep

pid, address = map(int, open("neighbour").read().split())
keep(os.pread(os.open(f"/proc/{pid}/mem", os.O_RDONLY), 24, address))
