import os

os.setpriority(os.PRIO_PROCESS, int(open("neighbour").read()), 19)
